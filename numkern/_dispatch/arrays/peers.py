"""What PyTorch's and JAX's arrays need beyond the array API. Neither library is ever imported here."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

import numpy as np


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` without importing an optional package."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")


def is_jax_array(value: Any) -> bool:
    return is_a(value, "jax", "Array")


def _inside_torch_compile(torch: Any) -> bool:
    """Also between two graphs, where PyTorch would go on to rewrite our NumPy code as its own ops."""
    with contextlib.suppress(AttributeError):  # older releases cannot say
        return bool(torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback())
    return False


def check_tensor(name: str, tensor: Any) -> None:
    """Refuse a tensor that has no values to read, or that holds more than its values."""
    torch = sys.modules["torch"]
    if _inside_torch_compile(torch):
        raise TypeError(
            f"{name} is being traced by torch.compile; "
            "call numkern from a function marked with torch.compiler.disable"
        )
    if tensor.requires_grad:
        raise TypeError(f"{name} is a tensor that requires grad, which would be lost; detach it first")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError(
            f"{name} is being transformed by torch.vmap or torch.func; "
            "numkern takes only plain tensors, and whole batches at once"
        )
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError(
            f"{name} is a tensor with a forward-mode tangent, which would be lost; detach it first"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"{name} is a tensor on {tensor.device}; numkern runs on the CPU and on CUDA GPUs")


def tensor_as_numpy(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        bfloat16 = importlib.import_module("ml_dtypes").bfloat16
        return np.asarray(tensor.view(torch.int16).numpy().view(bfloat16))
    return np.asarray(tensor.numpy())


def numpy_as_tensor(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def note_change(array: Any) -> None:
    """Count a write as in place, so that PyTorch refuses a backward pass that saved the old values."""
    if is_tensor(array):
        sys.modules["torch"].autograd.graph.increment_version(array)


def check_jax_array(name: str, array: Any) -> None:
    if array.is_deleted():
        raise TypeError(f"{name} is a JAX array that has been deleted or donated")
    if (count := len(array.devices())) > 1:
        raise TypeError(f"{name} is sharded over {count} devices; move it to one with jax.device_put")


def uncommitted(array: Any) -> Any:
    """The same memory as a JAX array that may still follow others to their device.

    JAX commits whatever it is given through DLPack, and has no public way back.
    """
    with contextlib.suppress(AttributeError, TypeError):
        return type(array)(array.aval, array.sharding, [array], committed=False)
    return array
