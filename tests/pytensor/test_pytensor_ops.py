"""`numkern.pytensor` gives what numkern gives, compiled by Numba with no object mode.

PyTensor warns when it falls back to object mode, and here a warning is an error.
"""

from functools import partial

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_allclose
from scipy import special

import numkern as nk

from ..kit.hosts import NAMES, assert_all_close, sample
from ..kit.processes import run_script

pytensor = pytest.importorskip("pytensor")
nkp = pytest.importorskip("numkern.pytensor")
pt = pytest.importorskip("pytensor.tensor")
compiled = partial(pytensor.function, mode="NUMBA", on_unused_input="ignore")
interpreted = partial(pytensor.function, mode="FAST_COMPILE", on_unused_input="ignore")


@pytest.mark.parametrize("function", [compiled, interpreted], ids=["numba", "python"])
@pytest.mark.parametrize("name", NAMES)
def test_every_op_and_its_derivatives(name, function):
    call = sample(name)
    inputs = [pt.tensor(name, shape=(None,) * x.ndim) for name, x in call.arrays.items()]
    value = call.through(nkp, *inputs)
    graphs = {"value": list(value) if isinstance(value, tuple) else [value]}
    if call.case.order:
        graphs["vjp"] = pytensor.grad((value * call.g).sum(), inputs)
        graphs["jvp"] = [pytensor.gradient.pushforward(value, inputs, inputs, use_op_pushforward=True)]
    if call.case.order > 1:
        along = sum((x * v).sum() for x, v in zip(graphs["vjp"], call.arrays.values(), strict=True))
        graphs["hvp"] = pytensor.grad(along, inputs)
    found = iter(function(inputs, [x for each in graphs.values() for x in each])(*call.arrays.values()))
    for request, each in graphs.items():
        assert_all_close([next(found) for _ in each], call.wanted(request))


@pytest.mark.parametrize("name", NAMES)
def test_shapes_need_no_evaluation(name):
    call = sample(name)
    wanted = [x.shape for x in call.wanted("value")]
    for is_static in True, False:
        inputs = [pt.tensor(shape=x.shape if is_static else (None,) * x.ndim) for x in call.arrays.values()]
        results = value if isinstance(value := call.through(nkp, *inputs), tuple) else (value,)
        shapes = pytensor.function(
            inputs,
            [x.shape for x in results],
            pytensor.compile.Mode("py", "fast_run"),
            on_unused_input="ignore",
        )
        assert not any("numkern" in str(node.op) for node in shapes.maker.fgraph.apply_nodes)
        assert [tuple(shape) for shape in shapes(*call.arrays.values())] == wanted
        assert not is_static or [x.type.shape for x in results] == wanted


def test_hessian_and_vectorize_graph(rng):
    x, rows, points = pt.dvector(), pt.dmatrix(), rng.standard_normal((2, 3))
    gradient = pytensor.grad(nkp.logsumexp(x), x)
    p = special.softmax(points, 1)
    assert_allclose(compiled([rows], pytensor.graph.vectorize_graph(gradient, {x: rows}))(points), p, 1e-14)
    hessian = compiled([x], pytensor.gradient.hessian(nkp.logsumexp(x), x))
    assert_allclose(hessian(points[0]), np.diag(p[0]) - np.outer(p[0], p[0]), 1e-13)


def test_a_sign_is_a_constant():
    b = pt.dvector()
    size, sign = nkp.logsumexp(np.zeros(2), b=b, return_sign=True)
    found = compiled([b], [size, sign, pytensor.grad(size, b)])([1.0, -3.0])
    assert_allclose(np.hstack(found), [np.log(2), -1, -0.5, -0.5], 1e-14)


def test_bad_arguments_raise_as_soon_as_they_are_known():
    emission, x = pt.tensor(shape=(None, 3)), pt.dmatrix()
    with pytest.raises(ValueError, match="emission has 3 states, so transition must end in"):
        nkp.chain_logsumexp(emission, np.zeros((4, 4)))
    with pytest.raises(np.exceptions.AxisError):
        nkp.softmax(x, 2)
    with pytest.raises(TypeError, match="groups must be known"):
        nkp.softmax(x, 1, groups=pt.lvector())
    with pytest.raises(NotImplementedError, match="has no derivatives"):
        pytensor.grad(nkp.chain_filter(emission, np.zeros((3, 3))).sum(), emission)


def test_a_bad_label_raises_our_error_from_a_new_graph_and_from_one_loaded_from_disk(tmp_path):
    script = """
        import pytensor, numkern.pytensor as nkp
        x = pytensor.tensor.dmatrix()
        try:
            pytensor.function([x], nkp.cross_entropy(x, [7]), mode="NUMBA")([[0.0, 0.0, 0.0]])
        except IndexError as error:
            print(error)
    """
    for _ in range(2):
        assert run_script(script, PYTENSOR_FLAGS=f"base_compiledir={tmp_path}").startswith("target")


def test_a_refused_covariance_gives_nan():
    q = pt.dscalar()
    total = nkp.kalman_log_prob([0.0, 3.0], 1.0, q, 1.0, 1.0, 0.0, 1.0).sum()
    both = compiled([q], [total, pytensor.grad(total, q)])
    wanted = nk.kalman_log_prob([0.0, 3.0], 1.0, 0.0, 1.0, 1.0, 0.0, 1.0).sum()
    assert_allclose([both(0.0), both(-1.0)], [[wanted, (9 / 1.5 - 1) / 3], [nan, nan]], 1e-14)


def test_arguments_are_read_as_the_plain_ops_read_them():
    with pytest.raises(TypeError, match="y is a masked array"):
        nkp.kalman_log_prob(np.ma.array([0.0, 999], mask=[0, 1]), 1.0, 1.0, 1.0, 1.0, 0.0, 1.0)
    with pytest.raises(ValueError, match="broadcast x against"):
        nkp.softmax_matmul(np.ones((1, 4)), np.ones((4, 2)), bias=np.ones((5, 4)))
    assert nkp.logsumexp(pt.fvector(), b=2).dtype == "float32"
    assert nkp.softmax([0.0, pt.dscalar()]).type.shape == (2,)
    for y, loadings in (np.ones((4, 3)), np.ones(3)), (pt.tensor(shape=(4, None)), pt.dvector()):
        mean, cov = nkp.kalman_filter(y, 0.9, 1.0, loadings, np.eye(3), 0.0, 1.0)
        assert (mean.type.shape, cov.type.shape) == ((4, 1), (4, 1, 1))
