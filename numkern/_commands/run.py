"""`python -m numkern check`: compare and time the cases, and print a table for each device."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numkern as nk

from .case import Case
from .cases import CASES, starting_with
from .places import CPU, Place, optional_module, survey

# On a GPU these reach a thread, a warp, a block and several blocks for each slice, and a strided axis.
COMPARED = (((70, 12), 1), ((9, 300), 1), ((3, 2000), 1), ((1, 41_001), 1), ((90, 40), 0))
TIMED_BYTES_ON_CPU, TIMED_BYTES_ON_GPU = 2**26, 2**28  # well past the caches
DTYPES: tuple[np.dtype, ...] = np.dtype(np.float32), np.dtype(np.float64)
TOLERANCE = 100  # in eps of the largest result: this looks for faults, and the test suite for the last bits


def errors(case: Case, place: Place, dtype: np.dtype) -> dict[str, float]:
    """Each result's worst error beside the CPU's in float64, in eps."""
    worst: dict[str, float] = {}
    for shape, axis in [(shape, 1) for shape in case.shapes] or COMPARED:
        arrays, g = case.inputs(shape, axis, dtype)
        wanted = case.calls(
            {name: array.astype(float) for name, array in arrays.items()},
            g,
            case.settings(shape, axis, CPU.put),
        )
        for name, call in case.calls(
            {name: place.put(a) for name, a in arrays.items()},
            place.put(g),
            case.settings(shape, axis, place.put),
        ).items():
            for got, want in zip(call(), wanted[name](), strict=True):
                error = np.abs(place.get(got) - want).max() / max(np.abs(want).max(), 1) / np.finfo(dtype).eps
                worst[name] = max(worst.get(name, 0), math.inf if np.isnan(error) else error)
    return worst


def _best_seconds(place: Place, work: Callable[[], object], repeats: int = 4) -> float:
    """Calls are queued in a row, so that a GPU does not wait for Python."""
    work()
    return (
        min(place.seconds(lambda: collections.deque((work() for _ in range(repeats)), 0)) for _ in range(3))
        / repeats
    )


def _nbytes(*arrays: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def _peer_calls(case: Case, place: Place, arrays: list[Any]) -> dict[str, Callable[[], object]]:
    calls: dict[str, Callable[[], object]] = {}
    if "special" in case.peers and (special := optional_module(place.special)):
        calls["SciPy" if place is CPU else "CuPy"] = functools.partial(
            case.peers["special"], special, 1, *arrays
        )
    if (
        "torch" in case.peers
        and (torch := optional_module("torch"))
        and (place is CPU or torch.cuda.is_available())
    ):
        calls["PyTorch"] = functools.partial(case.peers["torch"], torch, 1, *map(torch.from_dlpack, arrays))
    return calls


def _timed_bytes(place: Place) -> int:
    return TIMED_BYTES_ON_CPU if place is CPU else TIMED_BYTES_ON_GPU


def copy_bandwidth(place: Place) -> float:
    """Bytes read and written in a second, by the array library's own copy."""
    array = place.put(np.ones(_timed_bytes(place), np.uint8))
    return 2 * _nbytes(array) / _best_seconds(place, array.copy)


class Race(NamedTuple):
    """One result's call and the peers' calls for it, each of which has run once and so is compiled."""

    moved: int  # the fewest bytes that must move: each distinct array once
    ours: Callable[[], object]
    peers: dict[str, Callable[[], object]]


def _runs(work: Callable[[], object]) -> bool:
    try:
        work()
    except Exception:  # a peer may lack the function, an option or a dtype
        return False
    return True


def races(case: Case, place: Place, dtype: np.dtype) -> dict[str, Race]:
    shape = case.timed_shape(_timed_bytes(place) // dtype.itemsize)
    host_arrays, host_g = case.inputs(shape, 1, dtype)
    arrays, g = {name: place.put(array) for name, array in host_arrays.items()}, place.put(host_g)
    settings = case.settings(shape, 1, place.put)
    given = [*arrays.values(), *(settings[name] for name in case.fixed)]
    peers = {peer: work for peer, work in _peer_calls(case, place, given).items() if _runs(work)}
    ready = {}
    for name, call in case.calls(arrays, g, settings).items():
        moved = _nbytes(*arrays.values(), *call(), *([g] if name in ("vjp", "hvp") else []))
        ready[name] = Race(moved, call, peers if name == "value" else {})
    return ready


def shares(race: Race, place: Place, bandwidth: float) -> str:
    """Of the copy bandwidth, ours first."""
    least_seconds = race.moved / bandwidth
    text = f"{least_seconds / _best_seconds(place, race.ours):8.0%}"
    for peer, work in race.peers.items():
        text += f"   {peer} {least_seconds / _best_seconds(place, work):.0%}"
    return text


def heading(place: Place, bandwidth: float) -> str:
    """A `bandwidth` of 0 is for a table without speeds."""
    columns = f"{'op':28}{'dtype':9}{'result':7}{'error/eps':>10}{'':7}"
    if not bandwidth:
        return f"\n{place.name}\n{columns}"
    return f"\n{place.name}: copies {bandwidth / 1e9:.0f} GB/s\n{columns}of copy bandwidth"


def row(case: Case, dtype: np.dtype, result: str, error: float, speed: str) -> str:
    verdict = "WRONG" if error > TOLERANCE else "ok"
    return f"{case.name:28}{dtype.name:9}{result:7}{error:10.1f} {verdict:6}{speed}"


def check(prefixes: tuple[str, ...] = (), timing: bool = True) -> bool:
    """Whether every result agrees, and the GPU's packages work if they are installed."""
    cases, found, wrong = starting_with(prefixes, CASES.values()), survey(), 0
    print(f"numkern {nk.__version__}. The first run compiles each kernel, which takes a few minutes.")
    if not found.gpus:
        print(f"No GPU is checked, because {found.why_none}")
    for place in (CPU, *found.gpus):
        bandwidth = copy_bandwidth(place) if timing else 0
        print(heading(place, bandwidth))
        for case, dtype in itertools.product(cases, DTYPES):
            timed = races(case, place, dtype) if timing and case.timed else {}
            for result, error in errors(case, place, dtype).items():
                wrong += error > TOLERANCE
                speed = shares(timed[result], place, bandwidth) if timed else ""
                print(row(case, dtype, result, error, speed), flush=True)
    if wrong:
        print(f"\n{wrong} results are WRONG.")
    if found.broken:
        print(f"\nThe GPU install is BROKEN: {found.why_none}")
    elif not wrong:
        print("\nAll results agree." if found.gpus else "\nAll results agree on the CPU. No GPU was checked.")
    return not (wrong or found.broken)
