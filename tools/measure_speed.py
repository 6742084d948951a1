"""Time single calls from the asv benchmarks beside the peers, and write that part of docs/performance.rst.

It needs matplotlib, PyTorch, JAX and a C++ compiler for torch.compile beside numkern, and a quiet machine.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from matplotlib.figure import Figure
from pages import DOCS, figure, fill, grid, measured_on, paragraph, ratio
from timing import benchmarks, best_seconds, in_new_process

LIBRARIES = {
    "numkern": "numkern",
    "scipy": "SciPy, NumPy",
    "torch": "PyTorch",
    "torch.compile": "torch.compile",
    "jax": "JAX",
}
SECONDS = 0.4  # for each row and library
Times = dict[str, dict[str, float]]  # seconds, by the row's name and then the library


class Row(NamedTuple):
    """An asv benchmark, with all its parameters but the last, which is the library."""

    module: str
    benchmark: str
    parameters: tuple[str, ...]


ALONG_ROWS = (
    *("logsumexp", "logsumexp b", "logsumexp bias", "logmeanexp", "softmax", "log_softmax", "logcumsumexp"),
    *("cross_entropy", "entropy_logits", "kl_div", "kl_div log_target", "kl_div_logits", "log1mexp"),
)
ROWS = {
    **{op: Row("slice_ops", "Value", (op, "long rows", "float32")) for op in ALONG_ROWS},
    **{
        f"{op}, {layout}": Row("slice_ops", "Value", (op, layout, "float32"))
        for op in ("logsumexp", "softmax")
        for layout in ("short rows", "strided axis")
    },
    **{
        f"log_matmul, {case}": Row("products", "LogMatmul", (case, "value", "float32"))
        for case in ("large", "many small")
    },
    **{
        f"embedding {work}, {table}": Row("embedding", "Time", (work, table))
        for work in ("lookup", "bag", "backward")
        for table in ("narrow", "wide")
    },
    **{
        f"Gaussian {case}, {work}": Row("gaussians", "Time", (case, work, "float32"))
        for case in ("mixture", "small matrices", "large matrix", "low-rank batch")
        for work in ("log_prob", "gradient")
    },
}


def time_library(library: str) -> dict[str, float]:
    """The rows that `library` has."""
    times = {}
    for name, row in ROWS.items():
        benchmark = getattr(benchmarks(row.module), row.benchmark)()
        offered = benchmark.params[-1]
        parameter = "numpy" if library == "scipy" and "numpy" in offered else library
        if parameter not in offered:
            continue
        try:
            benchmark.setup(*row.parameters, parameter)
        except NotImplementedError:  # asv's way to skip
            continue
        times[name] = best_seconds(benchmark.call, SECONDS)
        print(f"{library:14}{name:40}{times[name] * 1e3:9.3f} ms", flush=True)
    return times


def speed_up(row: dict[str, float]) -> float:
    return min(seconds for library, seconds in row.items() if library != "numkern") / row["numkern"]


def draw(times: Times) -> None:
    names = sorted(times, key=lambda name: speed_up(times[name]))
    ratios = [speed_up(times[name]) for name in names]
    picture = Figure((7, 0.22 * len(times) + 0.7), layout="constrained")
    panel = picture.subplots()
    colours = ["tab:blue" if each >= 1 else "tab:orange" for each in ratios]
    bars = panel.barh(names, [each - 1 for each in ratios], left=1, color=colours)
    panel.bar_label(bars, [ratio(each).strip("*") + "x" for each in ratios], padding=3, fontsize=8)
    lowest, highest = math.floor(math.log2(min(*ratios, 1) / 1.5)), math.ceil(math.log2(max(ratios) * 1.3))
    ticks = [2.0**power for power in range(lowest, highest + 1)]
    panel.set(xscale="log", xlim=(ticks[0], ticks[-1]), xlabel="times the speed of the fastest peer")
    panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    panel.tick_params(labelsize=8)
    panel.minorticks_off()
    panel.margins(y=0.01)
    panel.axvline(1, color="black", linewidth=0.8)
    picture.savefig(DOCS / "speed.png", dpi=100)


def write(times: Times) -> None:
    cells = [["Case", *LIBRARIES.values(), "Ratio"]]
    for name, row in times.items():
        milliseconds = (figure(row[library] * 1e3) if library in row else "" for library in LIBRARIES)
        cells.append([name, *milliseconds, ratio(speed_up(row))])
    losses = [name for name, row in times.items() if speed_up(row) < 1]
    summary = f"numkern is the fastest on {len(times) - len(losses)} of these {len(times)} rows."
    if losses:
        summary += f" It loses on: {'; '.join(losses)}."
    fill("performance.rst", "speed", grid(cells), paragraph(summary), measured_on("scipy", "torch", "jax"))


def main() -> None:
    by_library = {library: in_new_process(time_library, library) for library in LIBRARIES}
    times = {
        name: {library: found[name] for library, found in by_library.items() if name in found}
        for name in ROWS
    }
    draw(times)
    write(times)


if __name__ == "__main__":
    main()
