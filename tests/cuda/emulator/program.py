"""Load a kernel, check a launch, and report its faults."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import native
from .linker import LOCAL, SHARED, STATIC, Image

# These mirror runtime.h.
_OPERANDS = 6
_STEP = np.dtype([("handler", "u8"), ("guard", "u4"), ("negated", "u4"), ("operands", "u4", _OPERANDS)])
_MEMORY_FAULTS = ("out of bounds", "write to read-only region", "misaligned access")
_FAULTS = (
    *_MEMORY_FAULTS,
    "deadlock",
    "divergent barrier",
    "shuffle from an absent lane",
    "trap",
    "no memory",
)


class _Launch(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("steps", "registers", "regions", "statics"),
            *("register_count", "region_count", "shared_bytes", "local_bytes", "grid", "block", "reverse"),
            *("fault_block", "fault_thread", "fault_step", "fault_address"),
        )
    )


class Region(NamedTuple):
    """Host memory that a kernel may touch."""

    address: int
    nbytes: int
    writable: bool


class Fault(RuntimeError):
    """A thread did something that a GPU refuses or leaves undefined."""

    def __init__(self, kind, block, thread, instruction, address=None):
        super().__init__(kind, block, thread, instruction, address)
        self.kind, self.block, self.thread, self.instruction, self.address = self.args

    def __str__(self):
        where = "" if self.address is None else f" at {self.address:#x}"
        return f"{self.kind}{where} in block {self.block}, thread {self.thread}: {self.instruction}"


class Program:
    """A PTX module with one kernel. Launches share no state, so several threads may launch at once."""

    def __init__(self, ptx: str):
        self._image = image = Image(ptx)
        handlers = native.handlers({step.form for step in image.steps})
        rows = []
        for step in image.steps:
            operands = [image.slots[operand] for operand in step.operands]
            operands += [0] * (_OPERANDS - len(operands))
            rows.append((handlers[step.form], image.slots[step.guard], step.negated, operands))
        self._steps = np.array(rows, _STEP)
        self._registers = np.array(image.registers, np.uint64)

    def launch(
        self,
        grid: int,
        block: int,
        arguments: Sequence[int | float | np.generic],
        memory: Sequence[Region],
        reverse: bool = False,
    ) -> None:
        """Run the kernel to its end; `reverse` flips the order of blocks, warps and lanes."""
        image = self._image
        max_threads = min(image.entry.max_threads, 1024)
        if not 1 <= grid < 2**31:
            raise ValueError(f"a grid must have 1 to 2**31 - 1 blocks, not {grid}")
        if not 1 <= block <= max_threads:
            raise ValueError(f"a block must have 1 to {max_threads} threads, not {block}")
        statics = self._statics(arguments)
        regions = np.array([*image.regions, *memory], np.uint64)
        launch = _Launch(
            steps=self._steps.ctypes.data,
            registers=self._registers.ctypes.data,
            regions=regions.ctypes.data,
            statics=statics.ctypes.data,
            register_count=len(self._registers),
            region_count=len(regions),
            shared_bytes=len(image.memory[SHARED]),
            local_bytes=len(image.memory[LOCAL]),
            grid=grid,
            block=block,
            reverse=bool(reverse),
        )
        if fault := native.scheduler()(ctypes.byref(launch)):
            kind = _FAULTS[fault - 1]
            address = launch.fault_address if kind in _MEMORY_FAULTS else None
            instruction = image.steps[launch.fault_step].text
            raise Fault(kind, launch.fault_block, launch.fault_thread, instruction, address)

    def _statics(self, arguments):
        """Return a fresh copy of the module's tables, with the arguments in place."""
        parameters = self._image.entry.parameters
        if len(arguments) != len(parameters):
            raise TypeError(f"the kernel takes {len(parameters)} arguments, not {len(arguments)}")
        statics = bytearray(self._image.memory[STATIC])
        for index, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True)):
            encoded = _encode(argument, parameter)
            if encoded is None or len(encoded) != parameter.nbytes:
                raise TypeError(f"argument {index} is .{parameter.type}, which {argument!r} does not fit")
            offset = self._image.parameter_offsets[parameter.name]
            statics[offset : offset + parameter.nbytes] = encoded
        return np.frombuffer(statics, np.uint8)


def _encode(argument, parameter):
    kind, nbytes = parameter.type[0], parameter.nbytes
    is_float = isinstance(argument, float | np.floating)
    # Compilers declare a float16 parameter as an integer; any other such mismatch is a mistake.
    if kind != "b" and is_float != (kind == "f") and not isinstance(argument, np.float16):
        return None
    if isinstance(argument, np.generic):
        return argument.tobytes()
    if is_float:
        return np.array(argument, f"f{nbytes}").tobytes()
    if -(256**nbytes) // 2 <= argument < 256**nbytes:
        return argument.to_bytes(nbytes, "little", signed=argument < 0)
    return None
