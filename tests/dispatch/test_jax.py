"""Where a JAX array lives, and how it is handed over. `make test-peers` runs these."""

import numpy as np
import pytest
import scipy.special

import numkern as nk
from numkern._dispatch import cuda

from ..kit.accuracy import assert_close
from ..kit.devices import cuda_adapter
from ..kit.processes import run_script

jax = pytest.importorskip("jax")


def test_on_two_devices():
    script = """
        import jax, numpy as np, pytest, numkern as nk
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        first, second = jax.devices()
        for spec in (PartitionSpec("rows"), PartitionSpec()):
            sharded = jax.device_put(np.zeros(2), NamedSharding(Mesh([first, second], "rows"), spec))
            with pytest.raises(TypeError, match="x is sharded over 2 devices"):
                nk.softmax(sharded)

        committed = jax.device_put(np.zeros(2), second)
        result = nk.softmax(committed)
        assert result.committed and result.device == second

        result = nk.softmax(jax.numpy.zeros(2))
        assert not result.committed and result.device == first
        assert (result + committed).tolist() == [0.5, 0.5]

        with jax.default_device(second):
            x = jax.numpy.zeros(2)
        assert not nk.softmax(x).committed and nk.softmax(x).device == second
        print("done")
    """
    two_cpus = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    assert run_script(script, **two_cpus) == "done"


def test_a_deleted_array_is_refused():
    x = jax.numpy.zeros(2)
    x.delete()
    with pytest.raises(TypeError, match="x is a JAX array that has been deleted"):
        nk.softmax(x)


@pytest.fixture
def gpu(monkeypatch):
    """JAX's arrays count as on an emulated GPU, and results go back through its real `from_dlpack`."""
    gpu = cuda_adapter()
    if not hasattr(gpu, "events"):
        pytest.skip("these tests watch the emulated adapter")
    monkeypatch.setattr(cuda, "_dlpack_gpu", lambda value: 0)
    monkeypatch.setattr(gpu, "from_dlpack", lambda number, value: gpu.Array(np.asarray(value)))
    monkeypatch.setattr(gpu, "export", lambda number, array, consume: consume(array.host))
    gpu.events.clear()
    return gpu


def test_a_kernel_ends_before_jax_may_reuse_its_input(gpu):
    x = np.arange(60, dtype="f4").reshape(5, 12) % 7
    result = nk.softmax(jax.numpy.asarray(x), 1)
    assert [event[0] for event in gpu.events] == ["launch", "synchronize"]
    assert not result.committed
    assert_close(np.asarray(result), scipy.special.softmax(x, 1))


def test_broadcast_properties_come_back_from_a_gpu(gpu):
    loc, tril = np.float32([1, 2]), np.float32([[1, 0], [2, 3]])
    p = nk.MultivariateNormal(jax.numpy.asarray(loc), scale_tril=jax.numpy.asarray(tril)).expand((3,))
    for result, want in [(p.mean, loc), (p.scale_tril, tril), (p.covariance_matrix, tril @ tril.T)]:
        assert isinstance(result, jax.Array)
        assert_close(np.asarray(result), np.stack([want] * 3))
