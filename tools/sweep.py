"""Plot each op's time per element against its slice length, to show cliffs.

    python tools/sweep.py [PICTURE.png] [OP ...]

Every array has about a million elements, or one slice if that is longer. It needs matplotlib.
"""

from __future__ import annotations

import functools
import itertools
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from pages import measured_on

from numkern._commands.cases import CASES

OPS = "logsumexp", "logsumexp b", "softmax", "log_softmax", "logcumsumexp", "kl_div", "kl_div_logits"
LENGTHS = 1, 2, 3, 5, 8, 13, 16, 31, 33, 47, 64, 97, 130, 257, 1000, 1024, 4099, 30_001, 300_007, 10**7
ELEMENTS = 2**20
SECONDS = 0.015  # for each point


class Curve(NamedTuple):
    axis: int
    values: str


CURVES = Curve(1, "plain"), Curve(0, "plain"), Curve(1, "spread"), Curve(1, "masked")


def best_seconds(call: Callable[[], object]) -> float:
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def numbers(name: str, dtype: str, values: str) -> dict[str, np.ndarray]:
    """Flat arrays to cut every shape from. Spread ones pass exp's range, and masked ones are half dropped."""
    rng, count = np.random.default_rng(0), max(LENGTHS)
    arrays = {}
    for argument in CASES[name].arrays:
        x = rng.standard_normal(count, np.float32).astype(dtype) * (100 if values == "spread" else 3)
        if values == "masked" and argument != "input":
            x[rng.random(count) < 0.5] = -np.inf
        is_weight = argument == "b" or (name, argument) == ("kl_div", "target")
        arrays[argument] = np.exp(-np.abs(x)) if is_weight else x
    return arrays


def nanoseconds(name: str, flat: dict[str, np.ndarray], length: int, axis: int) -> float:
    case, slices = CASES[name], max(ELEMENTS // length, 1)
    shape = (slices, length) if axis else (length, slices)
    arrays = {argument: x[: slices * length].reshape(shape) for argument, x in flat.items()}
    return (
        best_seconds(functools.partial(case.op, **arrays, axis=axis, **case.options))
        / (slices * length)
        * 1e9
    )


def main(picture: str = "sweep.png", *names: str) -> None:
    names, dtypes = names or OPS, ("float32", "float64")
    figure, panels = plt.subplots(
        len(names),
        2,
        figsize=(9, 1.6 * len(names) + 1),
        sharex=True,
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    print(
        f"{'ns for each element, by slice length':40}",
        *(f"{n:5.2g}" if n > 9999 else f"{n:5}" for n in LENGTHS),
    )
    for panel, (name, dtype) in zip(panels.flat, itertools.product(names, dtypes), strict=True):
        for axis, values in CURVES:
            flat, label = numbers(name, dtype, values), f"axis {axis}, {values}"
            times = [nanoseconds(name, flat, length, axis) for length in LENGTHS]
            print(f"{name:15}{dtype:9}{label:16}", *(f"{each:5.2f}" for each in times), flush=True)
            panel.loglog(LENGTHS, times, marker=".", linewidth=1, label=label)
        panel.set_title(f"{name}, {dtype}", fontsize=9)
        panel.grid(alpha=0.3)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(CURVES))
    figure.supxlabel(f"slice length\n\n{measured_on().strip()}", fontsize=10)
    figure.supylabel("nanoseconds for each element")
    figure.savefig(picture, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:])
