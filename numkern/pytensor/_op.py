"""The forms as one PyTensor `Op`, whose derivatives are that `Op` again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph import Apply, Constant, Op, Variable

from .._hosts.forms import Form, Slots
from .._hosts.functions import Arrays, Names, OpFunction, hosted_ops, numbers_in, with_sign, without_out
from .._op_types.op import Op as Declaration
from ._shapes import Outline, outline_of


def _is_connected(x: Any) -> bool:
    return not isinstance(x.type, DisconnectedType)


def _moves(tangent: Any) -> bool:
    """PyTensor may give zeros for an input that it is not differentiating by."""
    if not _is_connected(tangent):
        return False
    number = pt.get_underlying_scalar_constant_value(tangent, raise_not_constant=False)
    return isinstance(number, Variable) or bool(number != 0)


def _broadcast(a: Any, b: Any) -> Any:
    return pt.switch(pt.eq(a, 1), b, a)


class FormOp(Op):
    __props__ = ("form",)

    def __init__(self, form: Form) -> None:
        assert isinstance(form.function, OpFunction)
        self.form, self.function = form, form.function

    def __str__(self) -> str:
        return f"numkern{{{self.form}}}"

    def _examined(self, inputs: Sequence[Any]) -> tuple[Outline, Arrays]:
        """With stand-ins for the function's arrays."""
        arrays = self.form.split(inputs)[0]
        outline, shapes = (
            outline_of(self.function, arrays),
            {name: x.type.shape for name, x in arrays.items()},
        )
        return outline, outline.stand_ins(shapes, {name: x.dtype for name, x in arrays.items()})

    def make_node(self, *inputs: Any) -> Any:
        form, tensors = self.form, list(map(pt.as_tensor_variable, inputs))
        (outline, stand_ins), arrays = self._examined(tensors), form.split(tensors)[0]
        shapes = {name: x.type.shape for name, x in arrays.items()}
        own = [shapes[name] for name in form.slots[form.open]] if form.open else outline.static_shapes(shapes)
        pairs = list(zip(form.layouts(stand_ins), own, strict=True))
        for (found, *_), shape in pairs:
            if len(found) != len(shape) or any(n not in (None, m) for n, m in zip(shape, found, strict=True)):
                first, *others = arrays
                raise ValueError(f"broadcast {first} against {' and '.join(others)} first: they widen it")
        return Apply(self, tensors, [pt.tensor(dtype=x.dtype.name, shape=shape) for x, shape in pairs])

    def infer_shape(self, *arguments: Any) -> list[Any]:
        """Early releases of PyTensor 3 pass the graph first."""
        node, shapes = arguments[-2], self.form.split(arguments[-1])[0]
        if self.form.open:
            return [shapes[name] for name in self.form.slots[self.form.open]]
        outline = self._examined(node.inputs)[0]
        lengths = outline.lengths(shapes, _broadcast)
        return [
            tuple(pt.as_tensor(lengths[axis.name]).astype("int64") for axis in axes)
            for axes in outline.results
        ]

    def perform(self, node: Any, inputs: Sequence[Any], outputs: Any) -> None:
        form, (arrays, slots) = self.form, self.form.split(inputs)
        if form.order:
            results = form.derive(self.function.linearize(arrays, form.wrt), arrays, slots, None)
        else:
            found = self.function.results(arrays, None)
            results = list(found) if isinstance(found, tuple) else [found]
        for cell, result, variable in zip(outputs, results, node.outputs, strict=True):
            cell[0] = np.asarray(result, variable.dtype)

    def _apply(self, arrays: Arrays, slots: Slots, open_names: Names | None = None) -> list[Any]:
        form, operands = self.form.filled(arrays, slots, open_names)
        return list(FormOp(form)(*operands, return_list=True))

    def _differentiable(self, inputs: Sequence[Any]) -> list[str]:
        allowed, arrays = self.function.differentiable(self._examined(inputs)[1]), self.form.split(inputs)[0]
        return [name for name in arrays if name in allowed]

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        """Labels, indices and masks have no gradient."""
        allowed, names = self._differentiable(node.inputs), self.function.names
        fixed = [
            k for k, name in enumerate(names) if name not in allowed and "float" not in node.inputs[k].dtype
        ]
        return [[k not in fixed] * len(node.outputs) for k in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        form, (arrays, slots) = self.form, self.form.split(inputs)
        given = {
            name: g for name, g in zip(form.slots[form.open], cotangents, strict=False) if _is_connected(g)
        }
        if not form.order:
            form.require_another_order()
        filled, found = slots | {form.open: given}, dict[str, Any]()
        # Constants get a node of their own, which is dropped unless their gradients are really asked for.
        for are_constant in False, True:
            names = tuple(
                k for k in self._differentiable(inputs) if isinstance(arrays[k], Constant) == are_constant
            )
            found |= dict(zip(names, self._apply(arrays, filled, names) if names else (), strict=True))
        gradients = [
            found[name] if name in found else self._no_gradient(k, name, x)
            for k, (name, x) in enumerate(arrays.items())
        ]
        for k in slots:
            gradients += self._apply(arrays, {each: slot for each, slot in filled.items() if each != k})
        return gradients

    def _no_gradient(self, place: int, name: str, x: Any) -> Any:
        if "float" not in x.dtype:
            return disconnected_type()
        return grad_not_implemented(self, place, x, f"{self.function.name} has no derivative for {name}")

    def pushforward(
        self, inputs: Sequence[Any], outputs: Sequence[Any], tangents: Sequence[Any]
    ) -> list[Any]:
        (arrays, slots), (of_arrays, of_slots) = self.form.split(inputs), self.form.split(tangents)
        point = {name: v for name, v in of_arrays.items() if _moves(v) and "float" in arrays[name].dtype}
        if fixed := [name for name in point if name not in self._differentiable(inputs)]:
            raise NotImplementedError(f"{self.function.name} has no derivative for {', '.join(fixed)}")
        moved = {k: {name: v for name, v in slot.items() if _moves(v)} for k, slot in of_slots.items()}
        moved[len(self.form.slots)] = point
        terms = [self._apply(arrays, slots | {k: slot}) for k, slot in moved.items() if slot]
        return [
            functools.reduce(pt.add, each)
            for each in zip(*terms or [[*map(pt.zeros_like, outputs)]], strict=True)
        ]


def _as_tensor(name: str, given: Any) -> Any:
    if isinstance(given, Variable):
        return pt.as_tensor_variable(given)
    if _is_symbolic(given):
        return pt.stack([_as_tensor(name, item) for item in given])
    return pt.as_tensor_variable(numbers_in(name, given))


def _is_symbolic(given: Any) -> bool:
    return isinstance(given, Variable) or (isinstance(given, list | tuple) and any(map(_is_symbolic, given)))


def _symbolic(op: Declaration, arguments: dict[str, Any]) -> Any:
    if _is_symbolic(arguments.get("groups")):
        raise TypeError("groups must be known when the graph is built: pass a Groups, or an array of labels")
    function, given = OpFunction.of(op, arguments)
    if function.lazy:
        raise TypeError(
            "numkern.pytensor takes no lazy matrices: write the product or distances with tensors"
        )
    # As in numkern itself, a Python number leaves the precision to the others.
    weak = [name for name, x in given.items() if type(x) in (float, int) and function.is_real(name)]
    strong = {name: _as_tensor(name, x) for name, x in given.items() if name not in weak}
    floats = [x.dtype for x in strong.values() if "float" in x.dtype]
    dtype = np.result_type(*floats or [pytensor.config.floatX])
    tensors = {k: pt.constant(np.asarray(x, dtype)) if k in weak else strong[k] for k, x in given.items()}
    if not arguments.get("return_sign") or any("complex" in x.dtype for x in tensors.values()):
        results = FormOp(Form(function))(*tensors.values())
        return tuple(results) if isinstance(results, list) else results
    constants = map(pytensor.gradient.disconnected_grad, tensors.values())
    sign = FormOp(Form(function.with_settings(keepdims=True)))(*constants)[1]
    return with_sign(arguments | {"b": tensors.get("b")}, functools.partial(_symbolic, op), sign, pt)


FUNCTIONS = {op.name: without_out(op, "pytensor", functools.partial(_symbolic, op)) for op in hosted_ops()}
