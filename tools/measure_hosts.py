"""Time gradients inside JAX and PyTensor beside their own, and write that table of docs/performance.rst."""

from __future__ import annotations

from pages import figure, fill, grid, measured_on, ratio
from timing import benchmarks, best_seconds, in_new_process

HOSTS = {"JAX": "UnderJax", "PyTensor": "UnderPyTensor"}


def milliseconds(host: str, case: str, way: str) -> float:
    benchmark = getattr(benchmarks("hosts"), HOSTS[host])()
    benchmark.setup(case, way)
    return 1e3 * best_seconds(benchmark.call, 0.5)


def main() -> None:
    cells = [["Host", "Case", "numkern", "The host's own", "Ratio"]]
    for host, name in HOSTS.items():
        for case in getattr(benchmarks("hosts"), name).params[0]:
            ours, own = (in_new_process(milliseconds, host, case, way) for way in ("numkern", "own"))
            cells.append([host, case, figure(ours), figure(own), ratio(own / ours)])
            print(*cells[-1], flush=True)
    fill("performance.rst", "hosts", grid(cells), measured_on("jax", "pytensor"))


if __name__ == "__main__":
    main()
