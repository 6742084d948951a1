import gc

import hypothesis
import numpy as np
import pytest

from numkern._distributions.factors import crossovers

from .kit.devices import Cpu, Gpu, usable_gpus, where_gpu_tests_run
from .kit.kinds import KINDS
from .kit.plans import forget_plans

# Compiling makes many objects, and looking for cycles among them so often would take a tenth of the run.
gc.set_threshold(200_000)

# Seeded, and with no deadline because an example may compile.
hypothesis.settings.register_profile(
    "numkern",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("numkern")


WHERE_GPU_TESTS_RUN = where_gpu_tests_run()  # asked before any test puts the emulator in place


def repeats_other_gpu_tests(item):
    """Both precisions share their formulas, and all the ops on slices share the code for layouts."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    if "gpu" not in item.name:
        return False
    if item.get_closest_marker("slow_if_emulated") or given.get("shape") == (1,):
        return True
    rare_layout = given.get("kind", "gpu-C") not in ("gpu-C", "gpu-strided")
    shared = item.path.stem.startswith(("test_logsumexp_", "test_kl_div"))
    return given.get("dtype") == "float64" or (rare_layout and shared)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Compiling for the emulator is dear, so repeats are slow. `make test-ptx` runs every float64 kernel."""
    for item in () if usable_gpus() else filter(repeats_other_gpu_tests, items):
        item.add_marker(pytest.mark.slow)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(WHERE_GPU_TESTS_RUN, yellow=True)


@pytest.fixture
def monkeypatch(monkeypatch):
    """pytest's own, but no plan outlives a patch or predates it, so the tests' order does not matter."""
    forget_plans()
    yield monkeypatch
    forget_plans()


@pytest.fixture(params=[Cpu, Gpu], ids=["cpu", "gpu"])
def device(request):
    return request.param()


@pytest.fixture(params=list(KINDS))
def kind(request):
    return KINDS[request.param]()


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(params=["kernels", "library"])
def linear_algebra(request, monkeypatch):
    """The Gaussians as they are, and as they treat large matrices."""
    for name in dir(crossovers) if request.param == "library" else ():
        if name.startswith("kernel_"):
            monkeypatch.setattr(crossovers, name, lambda *sizes: False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
