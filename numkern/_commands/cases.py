"""The cases: every op's declared examples, the lazy matrices' and the Gaussians'."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .._op_types.op import OPS
from .case import Case
from .gaussians import GAUSSIAN_CASES
from .lazy_matrices import LAZY_CASES
from .peers import PEERS


def _declared(warm_only: bool) -> Iterator[Case]:
    for name, op in OPS.items():
        for each in (each for each in op.examples if each.warm_only == warm_only):
            label = f"{name} {each.label}".strip()
            yield Case(
                label,
                op.function,
                each.arrays,
                each.options,
                PEERS.get(label, {}),
                each.fixed,
                each.shapes,
                each.timed_core,
                op.order,
            )


CASES = {case.name: case for case in (*_declared(False), *LAZY_CASES, *GAUSSIAN_CASES)}
WARMED = (*CASES.values(), *_declared(True))


class UnknownOpError(LookupError):
    pass


def starting_with(prefixes: tuple[str, ...], cases: Iterable[Case]) -> list[Case]:
    """All of `cases` if there is no prefix."""
    chosen = [case for case in cases if case.name.startswith(prefixes or "")]
    if not chosen:
        raise UnknownOpError(f"no op starts with {' or '.join(prefixes)}; there are {', '.join(CASES)}")
    return chosen
