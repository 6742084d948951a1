"""One call of every declared op, for the tests of the libraries that trace them."""

from typing import Any, NamedTuple

import numpy as np

from numkern._commands.cases import CASES
from numkern._hosts.functions import hosted_ops

HOSTED = {op.name for op in hosted_ops()}
NAMES = [name for name, case in CASES.items() if getattr(case.op, "__name__", "") in HOSTED]
NAMES = [name for name in NAMES if not name.startswith("gaussian") and "lazy" not in name]


class Sample(NamedTuple):
    case: Any
    arrays: dict
    settings: dict
    g: np.ndarray

    def through(self, host, *arrays):
        """The op of the module `host`, on other arrays."""
        named = dict(zip(self.arrays, arrays, strict=True))
        return getattr(host, self.case.op.__name__)(**named, **self.settings)

    def wanted(self, call):
        """What numkern itself gives for "value", "vjp", "jvp" or "hvp". The arrays are their own tangents."""
        return self.case.calls(self.arrays, self.g, self.settings)[call]()


def sample(name):
    case = CASES[name]
    shape = min(case.shapes, key=np.prod) if case.shapes else (3, 7)
    arrays, g = case.inputs(shape, 1, np.dtype(float))
    return Sample(case, arrays, case.settings(shape, 1, np.asarray), g)


def assert_all_close(found, wanted):
    found = found if isinstance(found, tuple | list) else (found,)
    for got, want in zip(found, wanted, strict=True):
        assert (got.shape, got.dtype) == (np.shape(want), want.dtype)
        np.testing.assert_allclose(
            got, want, rtol=1e-11, atol=1e-12 * np.abs(np.nan_to_num(want, posinf=0, neginf=0)).max(initial=0)
        )
