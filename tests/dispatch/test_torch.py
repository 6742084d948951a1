"""What a PyTorch tensor holds beside its numbers. `make test-peers` runs these."""

import numpy as np
import pytest
import scipy.special

import numkern as nk

from ..kit.accuracy import assert_close
from ..kit.devices import cuda_adapter
from .test_array_api import CALLS, LIBRARIES, X, moved

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
# PyTorch's own modules warn of its own deprecations as they load.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def assert_backward_notices(write, out):
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    write(out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("call", CALLS)
def test_out_is_an_in_place_change(call):
    op, point, others = CALLS[call]
    arguments = moved(LIBRARIES["torch"](), point | others)
    assert_backward_notices(lambda out: op(**arguments, out=out), op(**arguments))
    name = next(iter(point))
    linear = nk.linearize(op, **arguments, wrt=name)
    assert_backward_notices(lambda out: linear.vjp(out=out), linear.vjp())
    assert_backward_notices(lambda out: linear.jvp(arguments[name], out=out), linear.jvp(arguments[name]))


def test_out_beside_a_sign_is_an_in_place_change():
    x = torch.from_numpy(X)
    assert_backward_notices(lambda out: nk.logsumexp(x, 1, x, return_sign=True, out=out), torch.zeros(6))


def test_a_refused_call_changes_no_version():
    out = torch.zeros(2)
    with pytest.raises(ValueError, match="out"):
        nk.softmax(torch.zeros(3), out=out)
    assert out._version == 0


def test_out_in_inference_mode():
    with torch.inference_mode():
        x = torch.zeros(2)
        assert nk.softmax(x, out=x).tolist() == [0.5, 0.5]


def test_a_forward_mode_tangent_is_refused():
    with forward_ad.dual_level():
        plain = torch.zeros(2)
        dual = forward_ad.make_dual(torch.zeros(2), torch.ones(2))
        for name, arguments in [("x", {"x": dual}), ("x", {"x": [dual]}), ("out", {"x": plain, "out": dual})]:
            with pytest.raises(TypeError, match=f"{name} is a tensor with a forward-mode tangent"):
                nk.softmax(**arguments)
        assert nk.softmax(plain).tolist() == [0.5, 0.5]


def test_a_list_may_not_hide_a_tensor_that_requires_grad():
    with pytest.raises(TypeError, match="x is a tensor that requires grad"):
        nk.softmax([torch.zeros(2), torch.zeros(2, requires_grad=True)])


def test_a_meta_tensor_is_refused():
    with pytest.raises(TypeError, match="x is a tensor on meta"):
        nk.softmax(torch.zeros(2, device="meta"))


@pytest.mark.parametrize("transform", ["vmap", "functionalize", "jacfwd"])
def test_transforms_are_refused(transform):
    with pytest.raises(TypeError, match=r"x is being transformed by torch\.vmap or torch\.func"):
        getattr(torch.func, transform)(nk.softmax)(torch.zeros(2, 3))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace the builtin")
def test_compile_is_refused_with_advice_that_works():
    nk.softmax(X, 1)  # from now on, each call starts with a built-in function that looks for a shortcut
    x, apart = torch.from_numpy(X), torch.compiler.disable(nk.softmax)
    with pytest.raises(TypeError, match=r"x is being traced by torch\.compile.*torch\.compiler\.disable"):
        torch.compile(lambda x: nk.softmax(2 * x, 1), backend="eager")(x)
    result = torch.compile(lambda x: apart(2 * x, 1) * 2, backend="eager")(x)
    assert_close(result.numpy(), 2 * scipy.special.softmax(2 * X, 1))


def negated(tensor):
    """As `z.conj().imag` gives: the memory is unchanged, and a flag holds the sign."""
    view = torch.complex(tensor, tensor).conj().imag
    assert view.is_neg()
    return view


def test_lazy_negation():
    assert_close(nk.softmax(negated(torch.from_numpy(X)), 1).numpy(), scipy.special.softmax(-X, 1))


def test_lazy_negation_on_a_gpu(monkeypatch):
    gpu, x = cuda_adapter(), negated(torch.from_numpy(X))
    if hasattr(gpu, "Array"):

        class OnGpu(torch.Tensor):
            is_cpu, is_cuda = False, True

            def __dlpack_device__(self):
                return 2, 0

            def __dlpack__(self):
                return gpu.Array(np.from_dlpack(torch.empty(0).set_(self.as_subclass(torch.Tensor))))

        x = x.as_subclass(OnGpu)
        monkeypatch.setattr(torch, "from_dlpack", lambda array: torch.from_numpy(array.host))
    else:
        x = negated(torch.from_numpy(X).cuda())
    assert x.is_neg()
    assert_close(nk.softmax(x, 1).cpu().numpy(), scipy.special.softmax(-X, 1))
    with pytest.raises(TypeError, match="out must be an array that can be written to"):
        nk.softmax(x, 1, out=x)
