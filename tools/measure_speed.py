"""Run asv's headline benchmarks, and write the chart and table of docs/performance.rst.

It needs asv, matplotlib, PyTorch and JAX beside numkern, and a quiet machine.
"""

from __future__ import annotations

import ast
import itertools
import json
import math
import subprocess
import sys
from collections import defaultdict

import matplotlib.pyplot as plt
from pages import DOCS, fill, grid

LIBRARIES = {"numkern": "numkern", "scipy": "SciPy, NumPy", "torch": "PyTorch", "jax": "JAX"}
CHOSEN = (
    r"Value\.time_call.*'long rows', 'float32'",
    r"embedding\.Time",
    r"gaussians\.Time.*'(mixture|small mat|large mat|low-rank b).*'(log_prob|gradient)', 'float32'",
)
Times = dict[str, dict[str, float]]  # seconds, by the row's name and then the library


def run_asv() -> Times:
    asv, root = [sys.executable, "-m", "asv"], DOCS.parent
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root, text=True).strip()
    options = ["--python=same", f"--set-commit-hash={commit}", "--record-samples"]
    subprocess.run([*asv, "machine", "--yes"], cwd=root, check=True)
    subprocess.run([*asv, "run", *options, *(f"--bench={each}" for each in CHOSEN)], cwd=root, check=True)
    newest = max(root.glob(f".asv/results/*/{commit[:8]}-*.json"), key=lambda path: path.stat().st_mtime)
    saved = json.loads(newest.read_text())
    times: Times = defaultdict(dict)
    for benchmark, values in saved["results"].items():
        columns = dict(zip(saved["result_columns"], values, strict=False))
        for texts, samples in zip(
            itertools.product(*columns["params"]), columns.get("samples", ()), strict=False
        ):
            if samples:
                *case, library = map(ast.literal_eval, texts)
                times[row_name(benchmark, case)]["scipy" if library == "numpy" else library] = min(samples)
    return times


def row_name(benchmark: str, case: list[str]) -> str:
    family = {"embedding": "embedding ", "gaussians": "Gaussian "}.get(benchmark.partition(".")[0], "")
    return family + ", ".join(word for word in case if word not in ("long rows", "float32"))


def speed_up(row: dict[str, float]) -> float:
    return min(seconds for library, seconds in row.items() if library != "numkern") / row["numkern"]


def draw(times: Times) -> None:
    figure, panel = plt.subplots(figsize=(7, 0.22 * len(times) + 0.7), layout="constrained")
    ratios = [speed_up(row) for row in times.values()]
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
    bars = panel.barh(list(times), [ratio - 1 for ratio in ratios], left=1, color=colours)
    panel.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3, fontsize=8)
    ticks = [2.0**power for power in range(-2, math.ceil(math.log2(max(ratios) * 1.3)) + 1)]
    panel.set(xscale="log", xlim=(ticks[0], ticks[-1]), xlabel="times the speed of the fastest peer")
    panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    panel.tick_params(labelsize=8)
    panel.minorticks_off()
    panel.margins(y=0.01)
    panel.axvline(1, color="black", linewidth=0.8)
    figure.savefig(DOCS / "speed.png", dpi=100)


def main() -> None:
    times = dict(sorted(run_asv().items(), key=lambda item: speed_up(item[1])))
    draw(times)
    cells = [["Case", *LIBRARIES.values(), "Ratio"]]
    for name, row in sorted(times.items(), key=lambda item: item[0].lower()):
        milliseconds = (f"{row[library] * 1e3:.3g}" if library in row else "" for library in LIBRARIES)
        ratio = f"{speed_up(row):.1f}"
        cells.append([name, *milliseconds, ratio if speed_up(row) >= 1 else f"**{ratio}**"])
    fill("performance.rst", "speed", grid(cells))


if __name__ == "__main__":
    main()
