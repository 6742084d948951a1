"""The ops inside users' `@njit` code, declared to Numba as soon as something else imports it.

An entry point would instead import numkern into every process that compiles, and miss a plain checkout.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _declare() -> None:
    importlib.import_module(".ops", __name__)


class _Loader:
    """Numba's own loader, and then `_declare`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        if _Finder in sys.meta_path:
            sys.meta_path.remove(_Finder)
        _declare()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "numba":
            return None
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def declare_with_numba() -> None:
    if sys.modules.get("numba") is not None:
        _declare()
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
