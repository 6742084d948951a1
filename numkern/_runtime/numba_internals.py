"""Every name that numkern takes from outside Numba's documented API, and what happens if one is gone.

Without a name that only the disk cache needs, each process compiles for itself. Without any other,
importing numkern fails with one message.
"""

from __future__ import annotations

import functools
import importlib
import operator
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir


def _find(path: str) -> Any:
    module, _, name = path.partition(":")
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def _unsupported(what: str) -> str:
    return (
        f"numkern does not know Numba {numba.__version__}, which lacks {what}. "
        "Upgrade numkern, or install an older Numba."
    )


def _required(path: str) -> Any:
    if (found := _find(path)) is None:
        raise ImportError(_unsupported(path.replace(":", ".")))
    return found


compiler_lock = _required("numba.core.compiler_lock:global_compiler_lock")
host_features = _required("numba.core.codegen:get_host_cpu_features")
borrowed = _required("numba.core.imputils:impl_ret_borrowed")
lower_constant = _required("numba.core.imputils:lower_constant")
as_dtype = _required("numba.np.numpy_support:as_dtype")
alloca_once = _required("numba.core.cgutils:alloca_once")
for_range = _required("numba.core.cgutils:for_range")
declared_function = _required("numba.core.cgutils:get_or_insert_function")
unpack_tuple = _required("numba.core.cgutils:unpack_tuple")
declare_global = _required("numba.core.typing.templates:infer_global")
AttributeTemplate = _required("numba.core.typing.templates:AttributeTemplate")
Signature = _required("numba.core.typing.templates:Signature")
_empty = _required("numba.np.arrayobj:_empty_nd_impl")
_context = _required("numba.core.registry:cpu_target.target_context")

_codegen = _context.codegen()

# What code is compiled for: LLVM's triple, the processor's name, and its features.
processor = _required("numba.core.codegen:JITCPUCodegen.magic_tuple")(_codegen)


def empty_array(context: Any, builder: ir.IRBuilder, kind: Any, shape: list[Any]) -> Any:
    """The instructions of `numpy.empty`, and its result."""
    return _empty(context, builder, kind, shape)._getvalue()


class Code(NamedTuple):
    """A compiled function of 64-bit integers, with C's calling convention."""

    library: Any  # Numba's, which holds the machine code
    symbol: str
    address: int


def code_in(library: Any, symbol: str) -> Code:
    return Code(library, symbol, library.get_pointer_to_function(symbol))


_new_library = _required("numba.core.codegen:JITCPUCodegen.create_library")
_new_module = _required("numba.core.codegen:JITCodeLibrary.create_ir_module")
_add_module = _required("numba.core.codegen:JITCodeLibrary.add_ir_module")
_keep_machine_code = _find("numba.core.codegen:JITCodeLibrary.enable_object_caching")
_serialize = _find("numba.core.codegen:JITCodeLibrary.serialize_using_object_code")
_unserialize = _find("numba.core.codegen:JITCPUCodegen.unserialize_library")
_app_dirs = _find("numba.misc.appdirs:AppDirs")


def library_from(name: str, fill: Callable[[Any], None]) -> Any:
    """Hand Numba's back end an LLVM module, which `fill` writes."""
    library = _new_library(_codegen, name)
    if _keep_machine_code:
        _keep_machine_code(library)
    fill(module := _new_module(library, name))
    _add_module(library, module)
    return library


@functools.cache
def can_save_code() -> bool:
    if not (able := all((_keep_machine_code, _serialize, _unserialize))):
        problem = _unsupported("the functions that store compiled code, so each process compiles again")
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return able


def to_bytes(code: Code) -> bytes | None:
    """None if the code might hold addresses of this process."""
    if getattr(code.library, "has_dynamic_globals", True):
        return None
    return pickle.dumps((_serialize(code.library), code.symbol))


def from_bytes(saved: bytes) -> Code:
    library, symbol = pickle.loads(saved)
    return code_in(_unserialize(_codegen, library), symbol)


def run_when_loaded(context: Any, prepare: Callable[[], None]) -> bool:
    """Have Numba call `prepare` whenever it loads the function being compiled from its cache, if it can."""
    hooks = getattr(context.active_code_library, "_reload_init", None)
    if hooks is not None:
        hooks.add(prepare)
    return hooks is not None


def personal_cache_folder() -> str | None:
    return _app_dirs and str(_app_dirs("numba", appauthor=False).user_cache_dir)


_threading = sys.modules.get("numba.np.ufunc.parallel")


def _thread_setting_unseen() -> int:
    """`numba.get_num_threads()` starts Numba's own threads, and takes a lock that forked children share."""
    if _threading._is_initialized:  # type: ignore[union-attr]
        return int(getattr(_threading, "_get_num_threads", numba.get_num_threads)())
    return int(numba.config.NUMBA_NUM_THREADS)


# What `numba.set_num_threads` last set on this thread.
thread_setting: Callable[[], int] = (
    _thread_setting_unseen if hasattr(_threading, "_is_initialized") else numba.get_num_threads
)
