"""Every name that numkern takes from outside Numba's documented API, and what happens if one is gone.

Without a name that only the disk cache needs, each process compiles for itself. Without any other,
importing numkern fails with one message.
"""

from __future__ import annotations

import functools
import importlib
import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numba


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
data_models = _required("numba.core.datamodel:default_manager")
host_features = _required("numba.core.codegen:get_host_cpu_features")
borrowed = _required("numba.core.imputils:impl_ret_borrowed")
as_dtype = _required("numba.np.numpy_support:as_dtype")
alloca_once = _required("numba.core.cgutils:alloca_once")
for_range = _required("numba.core.cgutils:for_range")
declared_function = _required("numba.core.cgutils:get_or_insert_function")
unpack_tuple = _required("numba.core.cgutils:unpack_tuple")
_context = _required("numba.core.registry:cpu_target.target_context")

# What code is compiled for: LLVM's triple, the processor's name, and its features.
processor = _required("numba.core.codegen:JITCPUCodegen.magic_tuple")(_context.codegen())


def lean_options(**wanted: bool) -> dict[str, bool]:
    """Those of some undocumented options of `njit` that still exist. They only save compiling time."""
    known = _find("numba.core.registry:cpu_target.options")
    return {name: value for name, value in wanted.items() if hasattr(known, name)}


class Code(NamedTuple):
    """The parts of a compiled function."""

    call: Callable[..., int]  # from Python
    library: Any
    symbol: str  # of its entry point with C's calling convention
    address: int
    owner: Any  # keeps it alive


def code_of(compiled: Any) -> Code:
    try:
        symbol, library = compiled.fndesc.llvm_cfunc_wrapper_name, compiled.library
        return Code(compiled.entry_point, library, symbol, library.get_pointer_to_function(symbol), compiled)
    except AttributeError as error:
        raise ImportError(_unsupported(f"the attribute {error.name} of compiled functions")) from None


_reduce = _find("numba.core.compiler:CompileResult._reduce")
_rebuild = _find("numba.core.compiler:CompileResult._rebuild")
_app_dirs = _find("numba.misc.appdirs:AppDirs")
_dumps = _find("numba.core.serialize:dumps")


@functools.cache
def can_save_code() -> bool:
    if not (able := all((_reduce, _rebuild, _dumps))):
        problem = _unsupported("the functions that store compiled code, so each process compiles again")
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return able


def to_bytes(compiled: Any) -> bytes | None:
    """None if the code might hold addresses of this process."""
    return None if getattr(compiled.library, "has_dynamic_globals", True) else _dumps(_reduce(compiled))


def from_parts(parts: tuple[Any, ...]) -> Any:
    """The compiled function, given the unpickled result of `to_bytes`."""
    return _rebuild(_context, *parts)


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
