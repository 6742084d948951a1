"""Time the whole jobs of asv_benchmarks/jobs, and write the README's chart and docs/performance.rst's tables.

It needs matplotlib, JAX and the specialist packages beside numkern, and a quiet machine. It writes nothing
unless the three programs of every job agree.
"""

from __future__ import annotations

import os
import sys
import tempfile
from typing import NamedTuple

import numpy as np
from pages import DOCS, figure, fill, grid, measured_on, paragraph, ratio
from timing import benchmarks, best_seconds, in_new_process, seconds

JOBS = benchmarks("jobs").JOBS
SECONDS = 0.7  # for each program, after its first run
COLOURS = {"numkern": "tab:blue", "specialist package": "silver", "jax.jit": "grey"}


class Run(NamedTuple):
    first: float  # seconds, with compiling and with importing a rival
    best: float
    answer: np.ndarray


class Race(NamedTuple):
    numkern: Run
    specialist: Run
    jax: Run

    @property
    def speed_up(self) -> float:
        return min(self.specialist.best, self.jax.best) / self.numkern.best


def run(name: str, package: str) -> Run:
    program, answers = JOBS[name].prepare(package), []
    first = seconds(lambda: answers.append(program()))
    return Run(first, best_seconds(program, SECONDS, fewest=1), answers[0])


def race(name: str) -> Race:
    job, runs = JOBS[name], []
    for package in "numkern", job.specialist, "jax":
        with tempfile.TemporaryDirectory() as empty:
            os.environ["NUMBA_CACHE_DIR"] = empty  # so that the first run compiles everything
            runs.append(in_new_process(run, name, package))
        gap = np.abs(runs[-1].answer - runs[0].answer).max() / np.abs(runs[0].answer).max()
        print(f"{name:22}{package:14}{runs[-1].best * 1e3:9.1f} ms, with a gap of {gap:.0e}", flush=True)
        if not gap <= job.tolerance:
            sys.exit(f"{package} and numkern disagree")
    return Race(*runs)


def verdict(speed_up: float) -> tuple[str, str]:
    """The words, and their colour."""
    times = max(speed_up, 1 / speed_up)
    if round(times, 1) == 1:
        return "level", "black"
    text = f"{times:.0f}x" if times >= 10 else f"{times:.1f}x"
    return (f"{text} faster", "tab:blue") if speed_up > 1 else (f"{text} slower", "tab:red")


def draw(races: dict[str, Race]) -> None:
    # Every timed process imports this file, so matplotlib is loaded only here.
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    picture = Figure((9, 0.42 * len(races) + 0.9), layout="constrained")
    panel = picture.subplots()
    for row, (name, runs) in enumerate(races.items()):
        times = [1e3 * each.best for each in runs]
        bars = panel.barh(row + np.array([-0.28, 0, 0.28]), times, 0.28, color=list(COLOURS.values()))
        names = "numkern", JOBS[name].specialist, "JAX"
        labels = [f"{library} {figure(time)}" for library, time in zip(names, times, strict=True)]
        panel.bar_label(bars, labels, padding=3, fontsize=7)
        for column, rival in (1.02, runs.specialist), (1.21, runs.jax):
            words, colour = verdict(rival.best / runs.numkern.best)
            panel.text(column, row, words, color=colour, va="center", transform=panel.get_yaxis_transform())
    for column, rival_name in (1.02, "the specialist"), (1.21, "jax.jit"):
        panel.text(column, 1.01, f"numkern beside\n{rival_name}", fontsize=8, transform=panel.transAxes)
    times = [1e3 * each.best for runs in races.values() for each in runs]
    panel.set(xscale="log", xlim=(min(times) / 2, max(times) * 5), ylim=(len(races) - 0.5, -0.5))
    panel.set_xlabel("milliseconds for the whole job once compiled, on a log scale (shorter is better)")
    panel.set_yticks(range(len(races)), list(races))
    panel.xaxis.set_major_formatter("{x:,g}")
    legend = [Patch(color=colour, label=label) for label, colour in COLOURS.items()]
    panel.legend(handles=legend, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=9)
    picture.savefig(DOCS / "jobs.png", dpi=100, bbox_inches="tight")


def write(races: dict[str, Race]) -> None:
    best = [["Job", "numkern", "Specialist", "JAX", "Ratio", "The specialist is"]]
    first = [["Job", "numkern", "Specialist", "JAX"]]
    for name, runs in races.items():
        times = (figure(1e3 * each.best) for each in runs)
        best.append([name, *times, ratio(runs.speed_up), JOBS[name].specialist])
        first.append([name, *(f"{each.first:.1f}" for each in runs)])
    specialists = dict.fromkeys(job.specialist for job in JOBS.values())
    fill("performance.rst", "jobs", grid(best), measured_on("scipy", "jax", *specialists))
    fill("performance.rst", "first runs", grid(first))
    tasks = (paragraph(f"- **{name}.** {job.task}").strip() for name, job in JOBS.items())
    fill("performance.rst", "tasks", "".join(task.replace("\n", "\n  ") + "\n" for task in tasks))


def main() -> None:
    races = {name: race(name) for name in JOBS}
    races = dict(sorted(races.items(), key=lambda item: -item[1].speed_up))
    draw(races)
    write(races)


if __name__ == "__main__":
    main()
