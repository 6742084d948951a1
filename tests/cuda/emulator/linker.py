"""Turn parsed PTX into one flat list of steps whose operands are all slots of a register file."""

import re
from collections import ChainMap
from typing import NamedTuple

from .instructions import translate
from .parser import UnsupportedPTX, parse, parse_literal, parse_variable, split_list

# These mirror runtime.h. The top byte of a generic address names the memory that it points into.
STATIC, SHARED, LOCAL = 1 << 56, 2 << 56, 3 << 56
SPECIAL_REGISTERS = ("%tid.x", "%ctaid.x", "%ntid.x", "%nctaid.x", "%laneid", "%warpid")

POISON = 2**64 - 1  # a NaN in every float format
_RED_ZONE = 64  # bytes between variables, so that running off one does not land in the next
_MAX_SHARED_BYTES = 48 * 1024
_CONSTANTS = {"WARP_SZ": 32} | {
    f"%{name}.{axis}": value
    for name, value in {"tid": 0, "ctaid": 0, "ntid": 1, "nctaid": 1}.items()
    for axis in "yz"
}

_INSTRUCTION = re.compile(r"(?:@(!?)(\S+) )?([^\s(]+) ?(.*)")
_CALL = re.compile(r"(?:\((.*?)\),)?([\w$]+)(?:,\((.*)\))?")
_REGISTERS = re.compile(r"\.reg ?\.(?:pred|[bsuf](?:8|16|32|64)|f16x2) (.*)")
_OPERAND = re.compile(r"[^,{}\[\]|+]+")


class Register:
    """Known by identity, since names repeat across scopes and inlined calls."""


class Step(NamedTuple):
    form: str  # the opcode and the shape of its operands, as in "ld.global.v2.f32 {x,x},[x+x]"
    operands: list  # each a Register or the bits of a constant
    guard: Register | int
    negated: bool
    text: str


class Image:
    """A kernel with its calls inlined and its variables and registers given places."""

    def __init__(self, ptx):
        variables, self._functions = parse(ptx)
        entries = [function for function in self._functions.values() if function.is_entry]
        if len(entries) != 1:
            raise UnsupportedPTX(f"expected one .entry, found {len(entries)}")
        if sum(v.nbytes for v in variables if v.space == "shared") > _MAX_SHARED_BYTES:
            raise UnsupportedPTX("more than 48 KiB of static shared memory")
        self.entry = entries[0]
        self.steps = []
        self.regions = []
        self.memory = {STATIC: bytearray(), SHARED: bytearray(), LOCAL: bytearray()}
        self._branch_targets = set()
        self._special = {name: Register() for name in SPECIAL_REGISTERS}
        self._globals = _CONSTANTS | self._special | {"_": Register()}
        parameters = self._place_parameters()
        self._globals |= {variable.name: self._place(variable) for variable in variables}
        self._inline(self.entry, parameters, callers=())
        self._emit("exit", ChainMap())
        self._assign_slots()

    def _place_parameters(self):
        # One region for them all, as regions are searched linearly and there can be hundreds.
        static, self.parameter_offsets = self.memory[STATIC], {}
        for parameter in self.entry.parameters:
            static += bytes(-len(static) % parameter.alignment)
            self.parameter_offsets[parameter.name] = len(static)
            static += bytes(parameter.nbytes)
        self.regions.append((STATIC, len(static), False))
        return {name: STATIC + offset for name, offset in self.parameter_offsets.items()}

    def _place(self, variable):
        """Reserve memory for a variable and return the value of its name."""
        window = {"shared": SHARED, "local": LOCAL, "param": LOCAL}.get(variable.space, STATIC)
        memory = self.memory[window]
        # Give no more alignment than was declared, so that a kernel cannot rely on luck.
        memory += bytes(_RED_ZONE + (variable.alignment - len(memory) - _RED_ZONE) % (2 * variable.alignment))
        offset = len(memory)
        memory += variable.initial.ljust(variable.nbytes, b"\0")
        self.regions.append((window + offset, variable.nbytes, variable.space != "const"))
        return offset if variable.space in ("shared", "local") else window + offset

    def _inline(self, function, parameters, callers):
        if function.name in callers:
            raise UnsupportedPTX(f"{function.name} is recursive")
        scope = function_scope = ChainMap(self._globals | parameters)
        branches = []
        for statement in function.body:
            if statement == "{":
                scope = scope.new_child()
            elif statement == "}":
                scope = scope.parents
            elif statement.endswith(":"):
                self._mark(statement[:-1], scope)
            elif statement.startswith("."):
                self._declare(statement, scope)
            else:
                _, guard, opcode, operands = _INSTRUCTION.fullmatch(statement).groups()
                if opcode in ("call", "call.uni") and not guard:
                    self._call(operands, scope, (*callers, function.name))
                elif opcode in ("bra", "bra.uni", "ret"):
                    branches.append((len(self.steps), operands or "<end>", scope))
                    self._emit(statement, scope, instead=("bra", "0"))
                else:
                    self._emit(statement, scope)
        self._mark("<end>", function_scope)
        for index, label, scope in branches:
            self.steps[index].operands[0] = (_look_up(label, scope) - index) % 2**64

    def _mark(self, label, scope):
        scope[label] = len(self.steps)
        self._branch_targets.add(len(self.steps))

    def _declare(self, statement, scope):
        if registers := _REGISTERS.fullmatch(statement):
            for item in split_list(registers[1]):
                stem, _, count = item.rstrip(">").partition("<")
                names = [f"{stem}{i}" for i in range(int(count))] if count else [stem]
                scope.update({name: Register() for name in names})
        else:
            variable = parse_variable(statement)
            scope[variable.name] = self._place(variable)

    def _call(self, operands, scope, callers):
        call = _CALL.fullmatch(operands.replace(" ", ""))
        if call is None or call[2] not in self._functions:
            raise UnsupportedPTX(f"unknown call: {operands}")
        callee = self._functions[call[2]]
        pairs = zip(
            callee.results + callee.parameters, split_list(call[1]) + split_list(call[3]), strict=True
        )
        self._inline(callee, {formal.name: _look_up(actual, scope) for formal, actual in pairs}, callers)

    def _emit(self, statement, scope, instead=None):
        negated, guard, *parts = _INSTRUCTION.fullmatch(statement).groups()
        opcode, operands = instead or parts
        operands = operands.replace(" ", "")
        if "[" in operands and "+" not in operands:
            operands = operands.replace("]", "+0]")
        form = f"{opcode} {_OPERAND.sub('x', operands)}".rstrip()
        if translate(form) is None:
            raise UnsupportedPTX(f"unknown instruction: {statement}")
        values = [_look_up(name, scope) for name in _OPERAND.findall(operands)]
        self.steps.append(Step(form, values, _look_up(guard or "1", scope), bool(negated), statement))

    def _assign_slots(self):
        """Set `slots`, and the `registers` that every thread starts with.

        Compilers name thousands of registers, and poisoning them all for each thread would outweigh most
        kernels. Those that are written first and then read within one straight run of code can never be
        seen unset, so the runs share one set of slots for them.
        """
        run, home = 0, dict.fromkeys(self._special.values())
        for index, step in enumerate(self.steps):
            run += index in self._branch_targets
            written = translate(step.form).outputs if step.guard == 1 else 0
            for value in (step.guard, *step.operands[written:]):
                if home.get(value) != run:
                    home[value] = None
            for value in step.operands[:written]:
                if not isinstance(value, Register):
                    raise UnsupportedPTX(f"the destination is not a register: {step.text}")
                if home.setdefault(value, run) != run:
                    home[value] = None
        lasting = [value for value, run in home.items() if run is None]
        self.slots = {value: slot for slot, value in enumerate(lasting)}
        used = [0] * (run + 1)
        for value, run in home.items():
            if run is not None:
                self.slots[value] = len(lasting) + used[run]
                used[run] += 1
        self.registers = [POISON if isinstance(value, Register) else value for value in lasting]
        self.registers += [POISON] * max(used)


def _look_up(name, scope):
    for names in scope.maps:  # several times quicker than ChainMap's own look-up
        if name in names:
            return names[name]
    return parse_literal(name)
