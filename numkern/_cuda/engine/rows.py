"""What a kernel on rows is written with: readers and writers made for its operands' dtypes and layouts.

Each takes `at`, the operands' addresses and strides. An operand that the work lacks reads as a default and
ignores writes. A thread has one item, and of a row it has one pack of columns, as a fragment.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from numkern._ir.rows import RowWork, Sizes
from numkern._ir.slices import Launcher, ceil_div

from ..runtime import toolkit
from ..runtime.toolkit import cuda, device, intrinsic, types
from .fragments import FragmentType, Unroller
from .memory import INT64, PACK_BYTES, Format, Run, Walk
from .teams import divide

Body = Callable[[Sizes, Any, int, int], None]
Reader = Callable[..., Any]
_THREADS = 128


@intrinsic
def lanewise(typing_context: Any, function: Any, operands: Any) -> Any:
    """A device function of numbers, applied along a tuple of fragments and numbers."""
    fragment = next(each for each in operands if isinstance(each, FragmentType))

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        code = Unroller(context, builder, fragment.real)
        pairs = zip(code.unpack(arguments[1]), operands, strict=True)
        given = [code.unpack(value) if kind == fragment else value for value, kind in pairs]
        return code.pack(code.map(function, given, fragment.count)[0])

    return fragment(function, operands), lower


class Operands:
    compiled = staticmethod(device)

    def __init__(self, work: RowWork, pack: int) -> None:
        self.pack, self._operands = pack, {operand.name: operand for operand in work.operands}
        self._real = types.float32 if work.precision == np.float32 else types.float64
        self._fragment = FragmentType(self._real, pack)

    def __contains__(self, name: str) -> bool:
        return name in self._operands

    def _reader(self, result: Any, parameters: tuple[Any, ...], emit: Callable[..., Any]) -> Reader:
        """A function of `at` and `parameters`, whose instructions `emit(code, at, *parameters)` writes."""

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            code = Unroller(context, builder, self._real)
            pairs = zip(code.unpack(arguments[1]), signature.args[1], parameters, strict=True)
            value = emit(code, arguments[0], *(context.cast(builder, *pair) for pair in pairs))
            return context.get_dummy_value() if value is None else value

        emitted = intrinsic(lambda typing_context, at, given: (result(at, given), lower))
        return device(lambda at, *given: emitted(at, given))

    def _view(self, code: Unroller, name: str, at: ir.Value) -> list[ir.Value]:
        return code.unpack(code.unpack(at)[list(self._operands).index(name)])

    def _address(self, code: Unroller, name: str, at: ir.Value, item: ir.Value) -> ir.Value:
        builder, rank = code.builder, len(self._operands[name].strides)
        address, _, *fields = self._view(code, name, at)
        for stride, extent in zip(fields, fields[rank:], strict=False):
            address = builder.add(address, builder.mul(builder.urem(item, extent), stride))
            item = builder.udiv(item, extent)
        return builder.add(address, builder.mul(item, fields[rank - 1]))

    def _format(self, code: Unroller, name: str) -> Format:
        return Format(code, self._operands[name].dtype)

    def _run(self, code: Unroller, name: str, at: Any, item: Any, column: Any, left: Any) -> Run:
        builder, stride, pack = code.builder, self._view(code, name, at)[1], INT64(self.pack)
        left = builder.select(builder.icmp_signed("<", left, pack), left, pack)
        walk = Walk(code, code.pack([left, pack, INT64(1)]), self.pack, self.pack)
        address = builder.add(self._address(code, name, at, item), builder.mul(column, stride))
        return Run(self._format(code, name), walk, address, stride, mirrored=False)

    def _constant(self, code: Unroller, number: float) -> ir.Value:
        return code.context.get_constant(self._real, number)

    def _zeros(self, code: Unroller, *unused: Any) -> ir.Value:
        return code.pack([self._constant(code, 0)] * self.pack)

    def integer(self, name: str) -> Reader:
        """`(at, item)`. The default is `item` itself."""

        def emit(code: Unroller, at: Any, item: Any) -> ir.Value:
            if name not in self:
                return item
            stored = self._format(code, name)
            widen = code.builder.sext if stored.dtype.kind == "i" else code.builder.zext
            return widen(stored.read(self._address(code, name, at, item)), INT64)

        return self._reader(types.int64, (types.int64,), emit)

    def set_integer(self, name: str) -> Reader:
        """`(at, item, integer)`, as int64."""

        def emit(code: Unroller, at: Any, item: Any, integer: Any) -> None:
            self._format(code, name).write(self._address(code, name, at, item), integer)

        return self._reader(types.none, (types.int64, types.int64), emit)

    def number(self, name: str) -> Reader:
        """`(at, item)`. The default is 1."""

        def emit(code: Unroller, at: Any, item: Any) -> ir.Value:
            if name not in self:
                return self._constant(code, 1)
            stored = self._format(code, name)
            return stored.decode(stored.read(self._address(code, name, at, item)))

        return self._reader(self._real, (types.int64,), emit)

    def set_number(self, name: str) -> Reader:
        """`(at, item, x)`."""

        def emit(code: Unroller, at: Any, item: Any, x: Any) -> None:
            stored = self._format(code, name)
            stored.write(self._address(code, name, at, item), stored.encode(x))

        return self._reader(types.none, (types.int64, self._real), emit)

    def zero(self) -> Reader:
        """`(at, any integer)`."""
        return self._reader(self._fragment, (types.int64,), self._zeros)

    def load(self, name: str) -> Reader:
        """`(at, item, column, left)`: the `left` numbers from `column` on, then zeros. The default is 0."""

        def emit(code: Unroller, at: Any, *place: Any) -> ir.Value:
            if name not in self:
                return self._zeros(code)
            run, zero = self._run(code, name, at, *place), self._constant(code, 0)
            return code.pack(
                [code.builder.select(run.walk.has(k), x, zero) for k, x in enumerate(run.load())]
            )

        return self._reader(self._fragment, (types.int64,) * 3, emit)

    def store(self, name: str) -> Reader:
        """`(at, item, column, left, fragment)`."""

        def emit(code: Unroller, at: Any, item: Any, column: Any, left: Any, fragment: Any) -> None:
            if name in self:
                self._run(code, name, at, item, column, left).store(code.unpack(fragment))

        return self._reader(types.none, (*(types.int64,) * 3, self._fragment), emit)

    def mark(self) -> Reader:
        """`(at, position)`, as the bits of a number. A bag's positions differ in their low 32 bits."""

        def emit(code: Unroller, at: Any, position: Any) -> ir.Value:
            bits = code.builder.trunc(position, ir.IntType(self._real.bitwidth))
            return code.builder.bitcast(bits, code.context.get_value_type(self._real))

        return self._reader(self._real, (types.int64,), emit)


class RowKernel:
    """`write(operands)` gives a thread's function, `(n, at, item, column)`."""

    def __init__(self, write: Callable[[Operands], Body], whole_rows: bool = False) -> None:
        self._write, self._whole_rows = write, whole_rows
        self._loaded: dict[tuple[Any, ...], Any] = {}

    def _write_kernel(self, work: RowWork, pack: int) -> Any:
        body = device(self._write(Operands(work, pack)))

        @cuda.jit
        def kernel(packs: int, n: Sizes, at: Any) -> None:
            item, part = divide(types.int64(cuda.blockIdx.x) * _THREADS + cuda.threadIdx.x, packs)
            if item < n.items:
                body(n, at, item, part * pack)

        return kernel

    def _function(self, work: RowWork, pack: int, gpu: Any) -> Any:
        variant = work.kernel, work.precision, tuple((o.name, o.dtype, len(o.strides)) for o in work.operands)
        if (gpu, variant) not in self._loaded:
            label = f"{work.kernel.replace('.', '_')}_{work.precision}"
            arguments = 0, work.sizes, tuple((0, *operand.fields) for operand in work.operands)
            write = functools.partial(self._write_kernel, work, pack)
            self._loaded[gpu, variant] = gpu.load(
                toolkit.build(label, variant, write, arguments, _THREADS, gpu.capability())
            )
        return self._loaded[gpu, variant]

    def plan(self, work: RowWork, gpu: Any) -> Launcher:
        tables = [each.dtype.itemsize for each in work.operands if each.name == "table"]
        pack = PACK_BYTES // max(min([work.precision.itemsize, *tables]), 2)
        packs = 1 if self._whole_rows else ceil_div(work.sizes.columns, pack)
        function, blocks = self._function(work, pack, gpu), ceil_div(work.sizes.items * packs, _THREADS)

        def launch(arrays: tuple[Any, ...]) -> None:
            arguments: tuple[int, ...] = packs, *work.sizes
            for array, operand in zip(arrays, work.operands, strict=True):
                arguments += (gpu.address(array), *operand.fields)
            gpu.launch(function, blocks, _THREADS, arguments)

        return launch
