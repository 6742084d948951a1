"""Whole jobs as a statistician would write them, beside a specialist package and under `jax.jit`.

`tools/measure_jobs.py` checks that the programs of a job agree, and writes their times into the manual.
"""

from __future__ import annotations

from typing import ClassVar

from ..skipping import skips_what_is_missing
from . import (
    classifier,
    cox,
    density,
    gaussian_process,
    hidden_markov,
    kalman,
    mixture,
    ranking,
    tagger,
    transport,
)

JOBS = {
    "Gaussian mixture": mixture.JOB,
    "Hidden Markov model": hidden_markov.JOB,
    "Cox regression": cox.JOB,
    "Ranking": ranking.JOB,
    "Transport, sharp": transport.SHARP,
    "Transport, blurred": transport.BLURRED,
    "Classifier": classifier.JOB,
    "Kernel density": density.JOB,
    "Tagger": tagger.JOB,
    "Gaussian process": gaussian_process.JOB,
    "Kalman, tracking": kalman.TRACKING,
    "Kalman, seasonal": kalman.SEASONAL,
}


class Whole:
    param_names: ClassVar = ["job", "library"]
    params: ClassVar = [list(JOBS), ["numkern", "specialist", "jax"]]

    @skips_what_is_missing
    def setup(self, name: str, library: str) -> None:
        package = JOBS[name].specialist if library == "specialist" else library
        self.run = JOBS[name].prepare(package)
        self.run()

    def time_job(self, name: str, library: str) -> None:
        self.run()
