"""One way to every op's derivatives. The checks are here, and each op brings a `Rule`."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Container
from types import MethodType
from typing import Any, ClassVar, TypeVar

import numpy as np

from .._dispatch import Arguments, Out, as_flag
from .._dispatch.arrays.axes import broadcasts_to
from .._dispatch.arrays.dtypes import ComplexInputError, check_numeric, floating
from .._dispatch.plans.slicing import tangent
from .._dispatch.plans.task import Shape
from .rule import Gradients, Outs, Rule

__all__ = ["Linearization", "Rule", "linearize", "rule_of", "tangent"]


_LAYOUT = operator.attrgetter("shape", "strides")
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


def _is_one(g: Any) -> bool:
    is_number = isinstance(g, float | int | np.floating) or (type(g) is np.ndarray and g.shape == ())
    return g is None or (is_number and np.asarray(g).dtype.kind in "fi" and bool(g == 1))


def _split_stack(shapes: dict[str, Shape]) -> Shape:
    """Take the first axis off the tangents' shapes, or off `g`'s if it is alone."""
    names = [name for name in shapes if name != "g"] or ["g"]
    stack = shapes[names[0]][:1]
    for name in names:
        if not stack or shapes[name][:1] != stack:
            found = " and ".join(f"{each} has shape {shapes[each]}" for each in names)
            raise ValueError(f"stacked=True needs one first axis that runs over the directions, but {found}")
    shapes.update({name: shapes[name][1:] for name in names})
    return stack


class Linearization:
    """An op's value and derivatives at one point. Make one with `linearize`.

    Each result is computed when it is first needed, and what the derivatives share is kept. If `wrt`
    was a tuple, then tangents, gradients and the `out` of a gradient are tuples in that order.
    """

    _is_used = False  # whether a derivative has been asked for
    _ahead: Any = None  # the result of `vjp()`, if reading `value` made it
    _awaits_vjp = False  # whether `value` came first, and could have made that
    # Whether the last such value was followed by a `vjp()` with no `out` or other `g`. A loop's next turn
    # usually does the same, and a wrong guess costs only time.
    _ahead_pays: ClassVar[bool] = True

    def __init__(self, rule: Rule, wrt: str | tuple[str, ...]) -> None:
        self._rule = rule
        self._several = isinstance(wrt, tuple)
        self._names = wrt if isinstance(wrt, tuple) else (wrt,)
        self._value: Any = None
        self._arrays = rule.arguments.arrays.values()
        self._layouts = list(map(_LAYOUT, self._arrays))

    def _check_unchanged(self) -> None:
        """Kernels have no bounds checks, and an array held by reference can be resized."""
        if list(map(_LAYOUT, self._arrays)) != self._layouts:
            raise ValueError("an input has changed its shape since linearize; call it again")

    @property
    def value(self) -> Any:
        """The op's result. Writing to it does not affect the derivatives."""
        if self._value is None:
            self._check_unchanged()
            if self._rule.gradient_gives_value and not self._is_used:
                self._ahead = self.vjp() if Linearization._ahead_pays else None
                self._awaits_vjp, Linearization._ahead_pays = True, False
            self._value = self._rule.value_before(self._names)
        return self._value

    def vjp(self, g: Any = None, *, stacked: bool = False, out: Any = None) -> Any:
        """The backward pass: the gradient of ``sum(g * value)``.

        `g` is anything that broadcasts to the value, and ones by default. With `stacked`, its first axis
        runs over several of those, and so does the result's.
        """
        if stacked is False and out is None:
            self._check_unchanged()
            self._is_used = True
            if self._awaits_vjp:
                # Taken in one step, because two threads must not both get the arrays. Another `g` frees them.
                ahead = vars(self).pop("_ahead", None)
                if _is_one(g):
                    Linearization._ahead_pays = True
                    if ahead is not None:
                        return ahead
            if gradients := self._rule.plain_vjp(g, self._names):
                return gradients if self._several else gradients[0]
        rule, arguments, stack = self._with({"g": 1.0 if g is None else g}, stacked)
        return self._gradients(rule.vjp, arguments, stack, out)

    def jvp(self, v: Any, *, stacked: bool = False, out: Any = None) -> Any:
        """The derivative of the value along `v`, which has the shape of the argument `wrt`.

        With `stacked`, `v` and the result have one more leading axis, which runs over several directions.
        """
        rule, arguments, _ = self._with(self._tangents(v), stacked)
        return rule.jvp(arguments, out)

    def hvp(self, g: Any, v: Any, *, stacked: bool = False, out: Any = None) -> Any:
        """The derivative of ``vjp(g)`` along `v`. As in `vjp`, None for `g` means ones.

        `stacked` is as in `jvp`: the directions share one `g`.
        """
        rule, arguments, stack = self._with({"g": 1.0 if g is None else g} | self._tangents(v), stacked)
        return self._gradients(rule.hvp, arguments, stack, out)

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

    def _with(self, directions: dict[str, Any], stacked: bool) -> tuple[Rule, Arguments, Shape]:
        """The rule to ask, its arguments with the checked directions, and the stack's shape."""
        self._check_unchanged()
        self._is_used = True
        rule, arguments = self._rule, self._rule.arguments.including(directions)
        arrays, shapes = arguments.arrays, {}
        for name in directions:
            _check_real(name, arrays[name])
            shapes[name] = arrays[name].shape
        stack = _split_stack(shapes) if stacked is not False and as_flag("stacked", stacked) else ()
        behind = " behind its first axis" if stack else ""
        if (shape := shapes.get("g", ())) != rule.value_shape and not broadcasts_to(shape, rule.value_shape):
            whose = behind if len(shapes) == 1 else ""
            raise ValueError(
                f"g of shape {shape}{whose} does not broadcast to the value's shape {rule.value_shape}"
            )
        for name in self._names if len(shapes) > ("g" in shapes) else ():
            if (shape := shapes[tangent(name)]) != arrays[name].shape:
                raise ValueError(f"v has shape {shape}{behind}, but {name} has shape {arrays[name].shape}")
        return rule.stacked(*stack) if stack else rule, arguments, stack

    def _gradients(
        self, derive: Callable[[Arguments, Outs], Gradients], arguments: Arguments, stack: Shape, out: Any
    ) -> Any:
        if not self._several:
            return derive(arguments, {self._names[0]: out})[0]
        if out is None:
            return derive(arguments, dict.fromkeys(self._names))
        outs, arrays = dict(zip(self._names, self._each("out", out), strict=True)), arguments.arrays
        targets = {name: Out(arguments, each) for name, each in outs.items()}
        for name, target in targets.items():  # all of them, before any is written
            target.check(stack + arrays[name].shape, floating(arrays[name].dtype))
        if not any(target.overlaps(array) for target in targets.values() for array in arrays.values()):
            return derive(arguments, outs)
        # One gradient would overwrite what the next one reads.
        fresh = arguments.including(
            dict(zip(outs, derive(arguments, dict.fromkeys(outs)), strict=True))
        ).arrays
        return tuple(target.store(fresh[name]) for name, target in targets.items())


def checked_wrt(
    wrt: Any,
    op: Callable[..., Any],
    differentiable: tuple[str, ...],
    given: Container[str],
    has_default: bool,
) -> str | tuple[str, ...]:
    """`given` has the names of the call's arrays."""
    if not differentiable:
        raise NotImplementedError(f"{op.__name__} has no derivatives")
    if wrt is None:
        if not has_default:
            choices = ", ".join(name for name in differentiable if name in given)
            raise ValueError(f"{op.__name__} has no default wrt; name one or more of {choices}")
        return differentiable[0]
    names = wrt if isinstance(wrt, tuple) else (wrt,)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"wrt must be a parameter's name or a tuple of different names, not {wrt!r}")
    for name in names:
        if name not in differentiable:
            error = NotImplementedError if name in inspect.signature(op).parameters else ValueError
            raise error(f"wrt={name!r}: {op.__name__} has derivatives only for {', '.join(differentiable)}")
        if name not in given:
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
    if type(f) is MethodType and f.__func__ in _RULES:
        args, f = (f.__self__, *args), f.__func__
    if (rule_type := _RULES.get(f)) is None:
        raise NotImplementedError(
            f"f must be one of numkern's ops; there are no derivatives for {f!r}. "
            "Pass the op from numkern itself or, for a function of your own, use numkern.autograd"
        )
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
    return Linearization(
        rule, checked_wrt(wrt, f, rule.differentiable, rule.arguments.arrays, rule.has_default)
    )
