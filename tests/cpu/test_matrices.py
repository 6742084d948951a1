import pytest
from numpy.testing import assert_array_equal

from numkern._dispatch.devices import CPU
from numkern._dispatch.plans.matrices import run
from numkern._formulas.matrices import each, matrix_kernel


@matrix_kernel("(u,r,c)->(u,c,r)", scratch="(u,r,c)", large=True)
def transposed_through_scratch(x, y, work):
    for source, target in (x, work), (work, y):
        for u in each(x.length):
            for r in each(x.shape[1]):
                for c in each(x.shape[2]):
                    target[(u, r, c) if target is work else (u, c, r)] = source[u, r, c]


@pytest.mark.parametrize("shape", [(5, 3, 2), (21, 5, 3, 2), (21, 0, 3, 2), (21, 4, 1, 1), (21, 4, 3, 1)])
def test_cores_of_three_axes_in_any_layout(shape, rng):
    x = rng.random(shape)
    for view in x, x[..., ::2, :, :], x.swapaxes(-1, -2), x.swapaxes(-1, -3):
        assert_array_equal(run(CPU, transposed_through_scratch, view), view.swapaxes(-1, -2))
