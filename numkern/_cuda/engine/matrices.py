"""Run a formula for one matrix over a batch, with a thread for each item. Its operands are plain arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numkern._ir.matrices import MatrixWork, packed_strides, parse_cores
from numkern._ir.slices import Launcher, ceil_div

from ..runtime import toolkit
from ..runtime.toolkit import cuda, device, intrinsic, types
from .fragments import Unroller
from .memory import INT64, global_pointer
from .teams import divide_words

_THREADS = 128
_MOST_BLOCKS = 1024  # they fill any GPU, and bound the scratch memory
_LEAST_RANK = 3  # batches are padded to this many axes, so that nearly all share their code


class _Form(NamedTuple):
    """All of an operand that shapes the code. Its fields are an address, core, core strides and strides."""

    dtype: np.dtype
    ndim: int
    written: bool

    @property
    def real(self) -> Any:
        return types.float32 if self.dtype == np.float32 else types.float64


def _pointer(code: Unroller, form: _Form, fields: list[ir.Value], position: list[ir.Value]) -> ir.Value:
    builder, address = code.builder, fields[0]
    for index, stride in zip(position, fields[1 + 2 * form.ndim :], strict=True):
        address = builder.add(address, builder.mul(index, stride))
    return global_pointer(builder, address, code.context.get_value_type(form.real))


def _array(code: Unroller, form: _Form, fields: list[ir.Value], pointer: ir.Value) -> ir.Value:
    array = code.context.make_array(types.Array(form.real, form.ndim, "A"))(code.context, code.builder)
    code.context.populate_array(
        array,
        data=code.builder.addrspacecast(pointer, array.data.type),
        shape=fields[1 : 1 + form.ndim],
        strides=fields[1 + form.ndim : 1 + 2 * form.ndim],
        itemsize=INT64(form.dtype.itemsize),
        meminfo=None,
    )
    return array._getvalue()


def _position(code: Unroller, item: ir.Value, extents: ir.Value) -> list[ir.Value]:
    position = []
    for extent in code.unpack(extents)[::-1]:
        item, index = divide_words(code.builder, item, extent)
        position.append(index)
    return position[::-1]


def _opener(real: Any, forms: tuple[_Form, ...], operands: int, constants: int) -> Any:
    """`(at, numbers, extents, item, thread)`: the formula's arguments, and where its number goes, if any."""
    given = [form for form in forms if form.ndim or not form.written]
    kinds = [types.Array(form.real, form.ndim, "A") if form.ndim else form.real for form in given]
    arguments_type = types.BaseTuple.from_types(kinds + [real] * constants)
    result = types.Tuple([arguments_type, types.Array(real, 0, "A")])

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        code, (at, numbers, extents, item, thread) = Unroller(context, builder, real), values
        position, arguments = _position(code, item, extents), []
        target = context.get_constant_null(result[1])
        for k, (form, fields) in enumerate(zip(forms, map(code.unpack, code.unpack(at)), strict=True)):
            pointer = _pointer(code, form, fields, position if k < operands else [thread])
            if form.ndim:
                arguments.append(_array(code, form, fields, pointer))
            elif form.written:
                target = _array(code, form, fields, pointer)
            else:
                arguments.append(builder.load(pointer))
        arguments += [context.cast(builder, x, types.float64, real) for x in code.unpack(numbers)[:constants]]
        return context.make_tuple(
            builder, result, [context.make_tuple(builder, arguments_type, arguments), target]
        )

    return intrinsic(
        lambda typing_context, at, numbers, extents, item, thread: (
            result(at, numbers, extents, item, thread),
            lower,
        )
    )


class MatrixKernel:
    def __init__(self, formula: Callable[..., Any], scratch: str) -> None:
        self._formula, self._scratch = device(formula), parse_cores(scratch)
        self._loaded: dict[tuple[Any, ...], Any] = {}

    def _write_kernel(self, work: MatrixWork, forms: tuple[_Form, ...]) -> Any:
        formula, real = self._formula, _Form(work.precision, 0, False).real
        open_item = _opener(real, forms, len(work.operands), len(work.constants))

        def keep_number(arguments: Any, target: Any) -> None:
            target[()] = formula(*arguments)

        has_number = any(form.written and not form.ndim for form in forms)
        run = device(keep_number if has_number else lambda arguments, target: formula(*arguments))

        @cuda.jit
        def kernel(items: int, extents: Any, at: Any, numbers: Any) -> None:
            item = thread = types.int64(cuda.blockIdx.x) * _THREADS + cuda.threadIdx.x
            while item < items:
                arguments, target = open_item(at, numbers, extents, item, thread)
                run(arguments, target)
                item += types.int64(cuda.gridDim.x) * _THREADS

        return kernel

    def plan(self, work: MatrixWork, gpu: Any) -> Launcher:
        blocks, itemsize = min(ceil_div(work.items, _THREADS), _MOST_BLOCKS), work.precision.itemsize
        padding, scratch = max(_LEAST_RANK - len(work.extents), 0), work.shapes_of(self._scratch)
        extents = (1,) * padding + work.extents
        forms = tuple(_Form(each.dtype, len(each.core), each.written) for each in work.operands)
        forms += tuple(_Form(work.precision, len(shape), True) for shape in scratch)
        fields = [(*each.core, *each.core_strides, *(0,) * padding, *each.strides) for each in work.operands]
        # Neighbouring threads' scratch numbers are neighbours in memory.
        threads = min(work.items, blocks * _THREADS)
        fields += [(*shape, *packed_strides(shape, threads * itemsize), itemsize) for shape in scratch]
        numbers = *map(float, work.constants), 0.0  # an empty tuple would be no parameter

        variant = work.kernel, work.precision, forms, len(extents)
        if (gpu, variant) not in self._loaded:
            label = f"{work.kernel.replace('.', '_')}_{work.precision}"
            like = 0, extents, tuple((0, *each) for each in fields), numbers
            write = functools.partial(self._write_kernel, work, forms)
            self._loaded[gpu, variant] = gpu.load(
                toolkit.build(label, variant, write, like, _THREADS, gpu.capability())
            )
        function = self._loaded[gpu, variant]

        def launch(arrays: tuple[Any, ...]) -> None:
            spaces = [gpu.scratch(math.prod(shape) * threads, work.precision) for shape in scratch]
            arguments: tuple[int | float, ...] = work.items, *extents
            for array, rest in zip((*arrays, *spaces), fields, strict=True):
                arguments += (gpu.address(array), *rest)
            gpu.launch(function, blocks, _THREADS, arguments + numbers)

        return launch


def matrix_kernel(scratch: str = "") -> Callable[[Callable[..., Any]], MatrixKernel]:
    """Make a kernel of a formula, which also takes the cores `scratch`, such as "(d),(r,r)"."""
    return functools.partial(MatrixKernel, scratch=scratch)
