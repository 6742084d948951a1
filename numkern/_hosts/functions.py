"""An op with its options fixed, which makes it a function of arrays alone."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._dispatch import Layout
from .._dispatch.arrays.axes import padded
from .._dispatch.arrays.dtypes import check_numeric
from .._dispatch.arrays.kinds import Portable, identify, stand_in
from .._dispatch.plans.task import Shape
from .._ir.typing import Array, UserArray
from .._op_types.batched.op import BatchedOp
from .._op_types.batched.sampling import SamplingOp
from .._op_types.batched.signature import Batching
from .._op_types.groups import Groups
from .._op_types.lazy.matrix import LazyMatrix, parts_of
from .._op_types.linearize import Linearization
from .._op_types.op import OPS, Call, Op
from .._op_types.slices.loss import LossOp
from .._op_types.slices.op import SliceOp
from .._op_types.slices.scan import ScanOp

Arrays = dict[str, UserArray]  # NumPy's, or a host's traced ones
Names = tuple[str, ...]


class Linear(Protocol):
    """A `Linearization` whose `wrt` is a tuple."""

    @property
    def value(self) -> Any: ...

    def vjp(self, g: Any, *, out: Any = None) -> Any: ...

    def jvp(self, v: Any, *, out: Any = None) -> Any: ...

    def hvp(self, g: Any, v: Any, *, out: Any = None) -> Any: ...


class Folding(NamedTuple):
    """Many calls of a function as one call, with new leading axes."""

    function: Function
    shapes: dict[str, Shape]  # each array's, after the new axes. An unlisted array cannot have them.
    is_whole: bool = False  # whether every listed array must have them in full, and not as 1


def missing_derivative(order: int, is_symmetric: bool = True, highest: int = 2) -> str | None:
    """What to say that a function has none of, or None if it has derivatives of this order."""
    if order > highest:
        return (
            "derivatives, so keep its arguments out of the differentiation",
            "second derivatives",
            "derivatives beyond the second order",
        )[highest]
    return "mixed second derivatives with scale_grad_by_freq" if order == 2 and not is_symmetric else None


def has_symmetric_hvp(options: dict[str, Any], wrt: Names) -> bool:
    """Scaling only the table's gradient makes the mixed terms asymmetric."""
    return not (options.get("scale_grad_by_freq") and len(wrt) > 1)


def numbers_in(name: str, given: Any) -> np.ndarray:
    """An argument that the host is not tracing, read and refused as the plain ops would."""
    array = identify(name, given).array
    check_numeric(name, array.dtype)
    return np.asarray(array)


def whole_shapes(batching: Batching) -> dict[str, Shape]:
    """Of the given arrays, each with all the axes of the batch and of its core."""
    rank, cores = len(batching.batch), batching.signature.inputs
    return {name: padded(batching.shapes[name], rank + len(cores[name].axes)) for name in batching.kept}


@dataclass(frozen=True)
class Function(abc.ABC):
    """A function of arrays alone.

    Equal functions give equal results, so a host may key its compiled code by them.
    """

    name: str
    names: Names  # of its arrays

    @abc.abstractmethod
    def layouts(self, arrays: Arrays) -> list[Layout]:
        """Check the arrays' shapes and dtypes, and give those of the results."""

    @abc.abstractmethod
    def differentiable(self, arrays: Arrays) -> Names: ...

    @abc.abstractmethod
    def lacks(self, order: int, is_forward: bool, wrt: Names) -> str | None:
        """What is missing for a derivative of that order, or None if it has one."""

    @abc.abstractmethod
    def results(self, arrays: Arrays, out: Array | None) -> Any:
        """An item of the batch that fails numerically is NaN, and so are its derivatives."""

    @abc.abstractmethod
    def linearize(self, arrays: Arrays, wrt: Names) -> Linear: ...

    @abc.abstractmethod
    def shares_work(self, arrays: Arrays) -> bool:
        """Whether the value leaves behind something that is costly for a derivative to find again."""

    @abc.abstractmethod
    def over_batch(self, arrays: Arrays) -> Folding | None:
        """How to make many such calls at once, along new leading axes, if the op takes that batch."""


@dataclass(frozen=True)
class _Lazy:
    """A lazy matrix without its parts."""

    argument: str
    kind: type[LazyMatrix]
    skip_diagonal: bool

    def made_from(self, arrays: Arrays) -> LazyMatrix:
        """It takes its parts out of `arrays`."""
        bare = object.__new__(self.kind)
        bare.bias, bare.skip_diagonal, prefix = None, self.skip_diagonal, f"{self.argument}."
        return bare._with_parts({k: arrays.pop(k) for k in list(arrays) if k.startswith(prefix)}, prefix)


@dataclass(frozen=True)
class OpFunction(Function):
    settings: tuple[tuple[str, Any], ...]
    groups: Groups | None
    lazy: tuple[_Lazy, ...]

    @staticmethod
    def of(op: Op, arguments: dict[str, Any]) -> tuple[OpFunction, Arrays]:
        """With the arrays as they were given. The `arguments` are by name."""
        call = op.bind(**arguments)
        checked = op.options_by_name(call)
        # The hosts' gradients are dense.
        settings = tuple((name, checked[name]) for name in op.options if name != "sparse")
        given = {name: x for name, x in call.arrays.items() if x is not None or name in op.required}
        lazy = tuple(
            _Lazy(name, type(x), x.skip_diagonal)
            for name, x in given.items()
            if name in op.lazy and isinstance(x, LazyMatrix)
        )
        arrays = {k: x.array if isinstance(x, Portable) else x for k, x in parts_of(given, op.lazy).items()}
        return OpFunction(op.name, tuple(arrays), settings, call.groups, lazy), arrays

    @property
    def op(self) -> Op:
        return OPS[self.name]

    def with_settings(self, **changed: Any) -> OpFunction:
        return replace(self, settings=tuple((dict(self.settings) | changed).items()))

    def is_real(self, name: str) -> bool:
        """Whether an integer given for this array is just a number, and not a label, an index or a length."""
        if isinstance(op := self.op, BatchedOp) and name in op.arrays:
            return not op.cores(*dict(self.settings).values()).inputs[name].integers
        return "." in name or (
            name in op.differentiable and not (isinstance(op, LossOp) and name == "target")
        )

    def _keywords(self, arrays: Arrays) -> dict[str, Any]:
        keywords = dict(self.settings, **arrays)
        for each in self.lazy:
            keywords[each.argument] = each.made_from(keywords)
        return keywords if self.groups is None else keywords | {"groups": self.groups}

    def call(self, arrays: Arrays) -> Call:
        return self.op.bind(**self._keywords(arrays))

    def layouts(self, arrays: Arrays) -> list[Layout]:
        if not dict(self.settings).get("return_sign"):
            return self.op.rule(self.call(arrays)).layouts
        (sign,) = self.with_settings(return_sign=False).layouts(arrays)
        return [sign._replace(dtype=np.zeros((), sign.dtype).real.dtype), sign]

    def differentiable(self, arrays: Arrays) -> Names:
        """A sign has no derivative: `with_sign` makes another call for the value beside it."""
        return (
            () if dict(self.settings).get("return_sign") else self.op.rule(self.call(arrays)).differentiable
        )

    def lacks(self, order: int, is_forward: bool, wrt: Names) -> str | None:
        return missing_derivative(order, has_symmetric_hvp(dict(self.settings), wrt), self.op.order)

    def results(self, arrays: Arrays, out: Array | None) -> Any:
        op, keywords = self.op.tolerant, self._keywords(arrays)
        return op.call(*op.values_of(**keywords if out is None else keywords | {"out": out}))

    def linearize(self, arrays: Arrays, wrt: Names) -> Linear:
        return Linearization(self.op.tolerant.linearized(**self._keywords(arrays)), wrt)

    def shares_work(self, arrays: Arrays) -> bool:
        if isinstance(self.op, BatchedOp):
            return self.op.shares_work(self.call(arrays))
        return bool(self.lazy) or isinstance(self.op, ScanOp)

    def over_batch(self, arrays: Arrays) -> Folding | None:
        op = self.op
        if isinstance(op, SliceOp):
            return self._slices_over_batch(op, arrays)
        if not isinstance(op, BatchedOp):  # only a plain lookup takes indices of any shape
            is_plain = not {"mode", "scale_grad_by_freq"} & {name for name, value in self.settings if value}
            return Folding(self, {"indices": arrays["indices"].shape}) if is_plain else None
        call = self.call(arrays)
        given = {name: Layout(x.shape, (), x.dtype) for name, x in call.arrays.items() if x is not None}
        whole = whole_shapes(op.examine(given, *call.options))
        # A lazy matrix's parts have as many axes as it does.
        ranks = {name: len(whole[name.partition(".")[0]]) for name in arrays}
        return Folding(
            self, {k: whole[k] if k in whole else padded(x.shape, ranks[k]) for k, x in arrays.items()}
        )

    def _slices_over_batch(self, op: SliceOp, arrays: Arrays) -> Folding | None:
        """The axes count from the end, so that leading ones join the slices that are already there."""
        rank, settings = max(x.ndim for x in arrays.values()), dict(self.settings)
        shapes = {name: padded(x.shape, rank) for name, x in arrays.items()}
        if isinstance(op, LossOp):
            shapes["target"] = arrays["target"].shape
            shapes.pop("weight", None)
            # The sum or mean of a single loss is that loss, unless it has a weight to divide by.
            if rank == 1 and "weight" not in arrays:
                settings["reduction"] = "none"
        if "axis" in settings and (settings["axis"] is not None or settings.get("reduction") != "none"):
            axis = tuple(range(rank)) if settings["axis"] is None else settings["axis"]
            axes = tuple(k % rank - rank for k in np.atleast_1d(axis).tolist()) if rank else ()
            settings["axis"] = axes[0] if len(axes) == 1 else axes
        folded = self.with_settings(**settings)
        # A reduction over everything would take in the new axes too, and some ops refuse an axis for it.
        two = {name: stand_in((2, *shapes[name]), x.dtype) for name, x in arrays.items() if name in shapes}
        try:
            fits = folded.layouts(arrays | two)[0].shape == (2, *self.layouts(arrays)[0].shape)
        except (TypeError, ValueError):
            fits = False
        return Folding(folded, shapes, is_whole=True) if fits else None


def hosted_ops() -> list[Op]:
    """Those that are functions of their arguments, and so draw no random numbers."""
    return [op for op in OPS.values() if not isinstance(op, SamplingOp)]


def without_out(op: Op, host: str, call: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    """A host's function for `op`, which hands `call` all its arguments by name."""

    @functools.wraps(op.function)
    def function(*args: Any, **keywords: Any) -> Any:
        if "out" in keywords:
            raise TypeError(f"numkern.{host}.{op.name} takes no out, since its results are always new")
        return call(dict(zip(op.places, op.values_of(*args, **keywords), strict=True)))

    parameters = [each for each in op.signature.parameters.values() if each.name != "out"]
    vars(function)["__signature__"] = op.signature.replace(parameters=parameters)
    function.__module__, function.__doc__ = f"numkern.{host}", f"`numkern.{op.name}`, for traced arrays."
    return function


def with_sign(arguments: dict[str, Any], call: Callable[[dict[str, Any]], Any], sign: Any, xp: Any) -> Any:
    """A sign is constant wherever the value has a derivative, so it can go into the weights.

    `sign` is the op's with `keepdims`, and is not traced. `call` runs the op, and `xp` is the host's NumPy.
    """
    if (b := arguments.get("b")) is not None:
        arguments = arguments | {"b": b * xp.where(abs(sign) < 1, 1, sign).astype(sign.dtype)}
    value = call(arguments | {"return_sign": False})
    return value, sign.reshape(value.shape)[()]
