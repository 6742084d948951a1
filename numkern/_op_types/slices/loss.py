"""What a loss adds to an op on slices: labels, weights for the classes, and a sum or mean over the slices."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..._dispatch import Arguments, Layout, Layouts, Out, Slicing
from ..._dispatch.arrays.dtypes import FLOAT64, INT64
from ..._dispatch.devices import CPU, Device
from ..._dispatch.plans.launch import run_on
from ..._dispatch.plans.recording import constant, step
from ..._dispatch.plans.rows import FaultError, RowResult, RowTask
from ..._formulas.slices.labels import WeighLabels
from ..._ir.placeholders import power_of_two_from
from ..._ir.rows import Constants
from ..._ir.typing import Array
from ..op import Call
from .op import SliceOp
from .rule import SliceRule, describe_gradient, describe_results, summed_to

# Logits whose gradient is made along with the value. Fewer gain nothing, and more may have no room for it.
_EAGER_BYTES = range(2**16, 2**25)
_MOST_KEPT_CLASSES = 2**18  # whose numbers are made once, and shared by all calls and recordings


class LossOptions(NamedTuple):
    axis: int
    ignore_index: int | None
    label_smoothing: float
    reduction: str


def reads(slicing: Slicing, name: str) -> bool:
    """Whether the kernel gets the operand of this name."""
    return name in dict(slicing.operands).values()


def along_classes(array: Any, slicing: Slicing) -> Any:
    """A 1-D array, shaped to broadcast along the slices."""
    return array.reshape((slicing.length,) + (1,) * (len(slicing.shape) - 1 - slicing.axes[0]))


@functools.cache
def _kept_numbers(count: int, dtype: np.dtype) -> np.ndarray:
    numbers = np.arange(count, dtype=dtype)
    numbers.flags.writeable = False
    return numbers


def positions(slicing: Slicing) -> Any:
    """The classes' numbers, which kernels compare with the label."""
    classes, dtype = slicing.length, slicing.precision
    if classes > _MOST_KEPT_CLASSES:
        return along_classes(np.arange(classes).astype(dtype), slicing)
    return along_classes(_kept_numbers(power_of_two_from(classes), dtype)[:classes], slicing)


def _can_hold(dtype: np.dtype, label: int) -> bool:
    limits = np.iinfo(dtype if dtype.kind in "iu" else INT64)
    return limits.min <= label <= limits.max


def _describe_labels(layouts: Layouts, classes: int, ignore_index: int | None) -> RowTask:
    shape, _, dtype, _ = layouts["labels"]
    n = Constants(math.prod(shape), rows=classes)
    if ignore_index is not None and _can_hold(dtype, ignore_index):
        n = n._replace(padding=(ignore_index + 2**63) % 2**64 - 2**63, ignores=1)  # as kernels read a uint64
    results = (RowResult("out", shape, FLOAT64),) if n.ignores or "weights" in layouts else ()
    return RowTask(WeighLabels, FLOAT64, n, results, checks=True)


def _refuse_label(
    device: Device, target: Array, classes: int, ignore_index: int | None, place: bool
) -> NoReturn:
    labels = device.download(device.snapshot(target))
    first = np.unravel_index(
        np.argmax(((labels < 0) | (labels >= classes)) & (labels != ignore_index)), labels.shape
    )
    label = f"target[{', '.join(map(str, first)) or '()'}]" if place else "a label in target"
    hint = "; pass ignore_index=-100 to ignore it" if labels[first] == -100 else ""
    raise IndexError(f"{label} is {labels[first]}, which is outside the {classes} classes{hint}") from None


def label_weights(
    device: Device, target: Array, weight: Array | None, classes: int, ignore_index: int | None, place: bool
) -> Array | None:
    """Check the labels, and give what each counts for, or None if all count 1. Errors may give a `place`."""
    arrays = {"labels": target} if weight is None else {"labels": target, "weights": weight}
    try:
        found = run_on(device, _describe_labels, (classes, ignore_index), arrays)
    except FaultError:
        _refuse_label(device, target, classes, ignore_index, place)
    return found[0] if found else None


def over_total(shares: Any, total: Any) -> Any:
    """A mean over a total of 0 is 0, and what is ignored stays so."""
    return np.where((total == 0) | (shares == 0), 0.0, shares / total)


class _Shares:
    """What each slice counts for in the result, from the checked labels and the classes' weights."""

    def __init__(self, device: Device, slicing: Slicing, options: LossOptions) -> None:
        self._device, self._classes, self._ignore_index = device, slicing.length, options.ignore_index
        self._is_mean, self._kernel_weighs = options.reduction == "mean", reads(slicing, "weight")
        count = math.prod(slicing.reduced_shape)
        self._equal = np.array(1 / count if self._is_mean and count else 1.0)

    def _weigh(self, labels: Array, weight: Array | None) -> Array | None:
        return label_weights(self._device, labels, weight, self._classes, self._ignore_index, True)

    def __call__(self, labels: Array | None = None, weight: Array | None = None) -> Array:
        if labels is None or (weights := self._weigh(labels, weight)) is None:
            return self._device.upload(self._equal)
        shares = self._weigh(labels, None) if self._kernel_weighs else weights
        shares = self._device.upload(np.ones(())) if shares is None else shares
        shares = over_total(shares, weights.sum()) if self._is_mean else shares
        # Arithmetic on a single label gives a NumPy scalar, and kernels take only arrays.
        return np.array(shares) if isinstance(shares, np.generic) else shares


class LossRule(SliceRule):
    """Each slice's `loss` is part of the state, so the value outlives a gradient written over the logits."""

    def __init__(self, arguments: Arguments, slicing: Slicing, options: LossOptions) -> None:
        super().__init__(arguments, slicing, ("input",) if reads(slicing, "label") else ("input", "target"))
        self._options = options
        self._derived: dict[str, Any] = {}
        is_total = slicing.total is not None and slicing.kernel.stores("vjp_x")
        logit_bytes = math.prod(slicing.shape) * slicing.precision.itemsize
        self.gradient_gives_value = is_total and arguments.device is CPU and logit_bytes in _EAGER_BYTES

    def derived(self) -> dict[str, Any]:
        if not self._derived:
            slicing, device, arrays = self.slicing, self.arguments.device, self.arguments.arrays
            with device.computing():
                labels = [
                    arrays[name]
                    for name in ("target", "weight")
                    if name in arrays and reads(slicing, "label")
                ]
                derived = {"share": step(_Shares(device, slicing, self._options), *labels)}
                if reads(slicing, "position"):
                    derived["position"] = constant(device.upload(positions(slicing)))
                if reads(slicing, "weight"):
                    weight = device.convert(arrays["weight"], slicing.precision)
                    derived["weight"] = along_classes(weight, slicing)
            self._derived |= derived
        return self._derived

    def state_names(self, slicing: Slicing) -> tuple[str, ...]:
        return slicing.kernel.state

    def _like_the_value(self, arguments: Arguments, per_slice: Any, stacked: bool, out: Any) -> Any:
        like = Layout(self.value_shape, (), self.slicing.value_dtype)
        return summed_to(arguments, per_slice, like, stacked, out)

    def evaluate(self, out: Any) -> Any:
        """The op's result, keeping nothing."""
        operands, options = self._operands(self.arguments), (self.slicing, ("value",))
        if self.slicing.total is None:
            return operands.call(describe_results, options, out)
        return self._like_the_value(self.arguments, operands.run(describe_results, options)[0], False, out)

    def value(self) -> Any:
        losses = self._with_state(self.arguments, self.slicing).arrays["loss"]
        return self._like_the_value(self.arguments, losses, False, None)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        if self.slicing.total is None:
            return super().jvp(arguments, out)
        options = self._along(self.slicing, "jvp"), ("jvp",)
        (changes,) = self._with_state(arguments, self.slicing).run(describe_results, options)
        return self._like_the_value(arguments, changes, self._stack is not None, out)

    def vjp_for(self, arguments: Arguments, name: str, out: Any) -> Any:
        """If it comes first, the same launch makes the state, while each slice is in the cache."""
        slicing, operands = self._slicing_for(name), self._operands(arguments)
        if self._stack is not None or slicing.precision in self.states:
            return super().vjp_for(arguments, name, out)
        state, target = slicing.kernel.state, None if out is None else Out(arguments, out)
        options = slicing, f"vjp_{dict(slicing.operands)[name]}", name, state
        gradient, *made = (
            operands.run_into(describe_gradient, options, target)
            if target
            else operands.run(describe_gradient, options)
        )
        self.states[slicing.precision] = dict(zip(state, made, strict=True))
        return target.written() if target else arguments.give(gradient)


class LossOp(SliceOp):
    """For the arrays `input`, `target` and `weight`, with `LossOptions`.

    Its kernels also take `position`, the classes' numbers, and `share`, what each slice counts for.
    """

    small_bytes = 2**23  # it has several launches, and quick ones

    def can_repeat(self, call: Call) -> bool:
        slicing = Arguments(call.arrays, self.required).examine(self.examine, *call.options)
        return bool(slicing.length <= _MOST_KEPT_CLASSES)

    def is_one_task(self, options: tuple[Any, ...]) -> bool:
        return False

    def _dense_rule(self, arguments: Arguments, slicing: Slicing, options: tuple[Any, ...]) -> LossRule:
        return LossRule(arguments, slicing, LossOptions(*options))

    def _dense_value(self, call: Call) -> Any:
        arguments = Arguments(call.arrays, self.required)
        slicing = arguments.examine(self.examine, *call.options)
        return self._dense_rule(arguments, slicing, call.options).evaluate(call.out)
