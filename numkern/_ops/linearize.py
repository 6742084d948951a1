"""One way to every op's derivatives. The checks are here, and each op brings a `Rule`."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from .._dispatch import Arguments, Out
from .._dispatch.axes import broadcasts_to
from .._dispatch.dtypes import ComplexInputError, check_numeric, floating
from .._dispatch.slicing import tangent
from .._dispatch.task import Shape

__all__ = ["Linearization", "Rule", "linearize", "rule_of", "tangent"]


class Rule(abc.ABC):
    """An op at one point. It is built from the op's own arguments, apart from `out`.

    Its derivatives get `arguments` with the checked cotangent `g` and each `tangent(name)` added.
    """

    differentiable: tuple[str, ...]
    has_default = True  # whether the first of those is the default `wrt`
    arguments: Arguments
    value_shape: Shape

    @abc.abstractmethod
    def value(self) -> Any: ...

    @abc.abstractmethod
    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any: ...

    @abc.abstractmethod
    def jvp(self, arguments: Arguments, out: Any) -> Any: ...

    @abc.abstractmethod
    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any: ...


R = TypeVar("R", bound=Callable[..., Rule])
_RULES: dict[Callable[..., Any], Callable[..., Rule]] = {}


def rule_of(op: Callable[..., Any]) -> Callable[[R], R]:
    def register(rule: R) -> R:
        _RULES[op] = rule
        return rule

    return register


def _check_real(name: str, array: Any) -> None:
    if array.dtype.char not in "fd":
        check_numeric(name, array.dtype)
        if array.dtype.kind == "c":
            raise NotImplementedError(
                f"derivatives are not implemented for complex input, and {name} is {array.dtype}"
            )


class Linearization:
    """An op's value and derivatives at one point. Make one with `linearize`.

    Each result is computed when it is first needed, and what the derivatives share is kept. If `wrt`
    was a tuple, then tangents, gradients and the `out` of a gradient are tuples in that order.
    """

    def __init__(self, rule: Rule, wrt: str | tuple[str, ...]) -> None:
        self._rule = rule
        self._several = isinstance(wrt, tuple)
        self._names = wrt if isinstance(wrt, tuple) else (wrt,)
        self._value: Any = None
        self._shapes = self._current_shapes()

    def _current_shapes(self) -> list[Shape]:
        return [array.shape for array in self._rule.arguments.arrays.values()]

    def _check_unchanged(self) -> None:
        """Kernels have no bounds checks, and an array held by reference can be resized."""
        if self._current_shapes() != self._shapes:
            raise ValueError("an input has changed its shape since linearize; call it again")

    @property
    def value(self) -> Any:
        """The op's result. Writing to it does not affect the derivatives."""
        if self._value is None:
            self._check_unchanged()
            self._value = self._rule.value()
        return self._value

    def vjp(self, g: Any = None, *, out: Any = None) -> Any:
        """The backward pass: the gradient of ``sum(g * value)``.

        `g` is anything that broadcasts to the value, and ones by default.
        """
        return self._gradients(self._rule.vjp, self._with({"g": 1.0 if g is None else g}), out)

    def jvp(self, v: Any, *, out: Any = None) -> Any:
        """The derivative of the value along `v`, which has the shape of the argument `wrt`."""
        return self._rule.jvp(self._with(self._tangents(v)), out)

    def hvp(self, g: Any, v: Any, *, out: Any = None) -> Any:
        """The derivative of ``vjp(g)`` along `v`. As in `vjp`, None for `g` means ones."""
        return self._gradients(
            self._rule.hvp, self._with({"g": 1.0 if g is None else g} | self._tangents(v)), out
        )

    def _each(self, label: str, given: Any) -> tuple[Any, ...]:
        if not self._several:
            return (given,)
        if not isinstance(given, tuple | list) or len(given) != len(self._names):
            raise ValueError(
                f"{label} must be a tuple of {len(self._names)} arrays, one for each of wrt={self._names}"
            )
        return tuple(given)

    def _tangents(self, v: Any) -> dict[str, Any]:
        return dict(zip(map(tangent, self._names), self._each("v", v), strict=True))

    def _with(self, directions: dict[str, Any]) -> Arguments:
        self._check_unchanged()
        arguments, value_shape = self._rule.arguments.including(directions), self._rule.value_shape
        arrays = arguments.arrays
        for name in directions:
            _check_real(name, arrays[name])
        if (
            "g" in directions
            and (shape := arrays["g"].shape) != value_shape
            and not broadcasts_to(shape, value_shape)
        ):
            raise ValueError(f"g of shape {shape} does not broadcast to the value's shape {value_shape}")
        for name in self._names:
            if (v := arrays.get(tangent(name))) is not None and v.shape != arrays[name].shape:
                raise ValueError(f"v has shape {v.shape}, but {name} has shape {arrays[name].shape}")
        return arguments

    def _gradients(self, derive: Callable[[Arguments, str, Any], Any], arguments: Arguments, out: Any) -> Any:
        if not self._several:
            return derive(arguments, self._names[0], out)
        if out is None:
            return tuple(derive(arguments, name, None) for name in self._names)
        outs, arrays = self._each("out", out), arguments.arrays
        targets = [Out(arguments, each) for each in outs]
        for name, target in zip(self._names, targets, strict=True):  # all of them, before any is written
            target.check(arrays[name].shape, floating(arrays[name].dtype))
        if not any(target.overlaps(array) for target in targets for array in arrays.values()):
            return tuple(derive(arguments, name, each) for name, each in zip(self._names, outs, strict=True))
        # One gradient would overwrite what the next one reads.
        fresh = arguments.including({name: derive(arguments, name, None) for name in self._names}).arrays
        return tuple(target.store(fresh[name]) for name, target in zip(self._names, targets, strict=True))


def _checked_wrt(wrt: Any, op: Callable[..., Any], rule: Rule) -> str | tuple[str, ...]:
    if wrt is None:
        if not rule.has_default:
            given = (name for name in rule.differentiable if name in rule.arguments.arrays)
            raise ValueError(f"{op.__name__} has no default wrt; name one or more of {', '.join(given)}")
        return rule.differentiable[0]
    names = wrt if isinstance(wrt, tuple) else (wrt,)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"wrt must be a parameter's name or a tuple of different names, not {wrt!r}")
    for name in names:
        if name not in rule.differentiable:
            error = NotImplementedError if name in inspect.signature(op).parameters else ValueError
            raise error(
                f"wrt={name!r}: {op.__name__} has derivatives only for {', '.join(rule.differentiable)}"
            )
        if name not in rule.arguments.arrays:
            raise ValueError(f"wrt={name!r}, but no {name} was given")
    return names if isinstance(wrt, tuple) else names[0]


def linearize(
    f: Callable[..., Any], /, *args: Any, wrt: str | tuple[str, ...] | None = None, **options: Any
) -> Linearization:
    """The value and derivatives of the numkern op ``f(*args, **options)``.

    Parameters
    ----------
    f
        One of numkern's ops, or a Gaussian's `log_prob`, `entropy` or `rsample`.
    *args, **options
        Its arguments, apart from `out`. Arrays are held by reference: after changing one, linearize again.
    wrt
        The name of the parameter to differentiate by, or a tuple of names. The default is the main input.

    Examples
    --------
    >>> import numkern as nk
    >>> linear = nk.linearize(nk.logsumexp, [0.0, 0.0])
    >>> linear.vjp()
    array([0.5, 0.5])
    >>> linear.hvp(1.0, [1.0, 0.0])
    array([ 0.25, -0.25])
    """
    if not callable(f):
        raise TypeError(f"f must be one of numkern's ops, not {type(f).__name__}")
    if inspect.ismethod(f) and f.__func__ in _RULES:
        args, f = (f.__self__, *args), f.__func__
    if (rule_type := _RULES.get(f)) is None:
        raise NotImplementedError(f"f must be one of numkern's ops; there are no derivatives for {f!r}")
    if options.pop("out", None) is not None:
        raise ValueError("linearize takes no out=; pass it to vjp, jvp or hvp")
    try:
        rule = rule_type(*args, **options)
    except ComplexInputError as error:
        raise NotImplementedError(f"derivatives are not implemented for complex input: {error}") from None
    except TypeError:
        inspect.signature(f).bind(*args, **options)  # a wrong call is better told without the rule's name
        raise
    for name in rule.differentiable:
        if name in rule.arguments.arrays:
            _check_real(name, rule.arguments.arrays[name])
    return Linearization(rule, _checked_wrt(wrt, f, rule))
