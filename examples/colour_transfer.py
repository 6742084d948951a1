"""Give one photograph the colours of another, by optimal transport with Sinkhorn's log-domain iteration.

    python examples/colour_transfer.py [PICTURE.png]

The photographs ship with scikit-learn, by danielbuechele and vultilion on Flickr, under CC BY 2.0.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.special
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.datasets import load_sample_image

import numkern as nk

FEW, MANY = 1000, 20_000  # colours sampled from each photograph
BLUR = 0.01  # the entropic regularisation, in squared RGB distance
ITERATIONS, REFINEMENTS = 100, 10

Step = Callable[[np.ndarray], np.ndarray]  # from one side's log-potentials to those that balance the other's


def log_kernel(points: np.ndarray, others: np.ndarray, potential: np.ndarray) -> nk.SquaredDistances:
    return nk.SquaredDistances(points, others, scale=-1 / BLUR, bias=potential)


def lazy_step(points: np.ndarray, others: np.ndarray) -> Step:
    return lambda potential: -nk.logsumexp(log_kernel(points, others, potential), axis=1)


def scipy_step(points: np.ndarray, others: np.ndarray) -> Step:
    scores = cdist(points, others, "sqeuclidean") / -BLUR
    return lambda potential: -scipy.special.logsumexp(scores + potential, axis=1)


def sinkhorn(
    name: str, there: Step, back: Step, potential: np.ndarray, count: int
) -> tuple[np.ndarray, float]:
    """The target colours' log-potentials, which balance the transport plan, and the seconds taken."""
    start = time.perf_counter()
    for iteration in range(1, count + 1):
        potential = back(there(potential))
        if iteration % (count // 2) == 0:
            print(f"  {name}: iteration {iteration} of {count}", flush=True)
    return potential, time.perf_counter() - start


def beside_scipy(colours: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """The potentials at a size whose matrix SciPy can store."""
    start = np.zeros(len(palette))
    lazy_step(colours, palette)(start)  # numkern compiles on first use
    (potential, seconds), (scipy_potential, scipy_seconds) = (
        sinkhorn(name, step(colours, palette), step(palette, colours), start, ITERATIONS)
        for name, step in (("numkern", lazy_step), ("SciPy", scipy_step))
    )
    difference = np.abs(potential - scipy_potential).max()
    print(f"numkern {seconds:.2f} s, SciPy {scipy_seconds:.2f} s: {scipy_seconds / seconds:.1f}x as fast")
    print(f"the potentials differ by at most {difference:.1e}")
    if not difference < 1e-9:
        sys.exit("numkern and SciPy disagree")
    return potential


def unstored(rows: np.ndarray, columns: np.ndarray) -> str:
    return f"a matrix of {len(rows) * len(columns) * rows.itemsize / 1e9:.1f} GB that is never stored"


def main(picture: Path) -> None:
    print("Colour transfer by Sinkhorn's iteration (the first run also compiles)", flush=True)
    source, target = (load_sample_image(name) / 255 for name in ("china.jpg", "flower.jpg"))
    rng, pixels = np.random.default_rng(0), source.reshape(-1, 3)
    colours, palette = (rng.choice(photo.reshape(-1, 3), MANY, replace=False) for photo in (source, target))
    print(f"{FEW:,} colours of each photograph")
    rough = beside_scipy(colours[:FEW], palette[:FEW])

    print(f"{MANY:,} colours of each, starting from that plan: {unstored(colours, palette)}", flush=True)
    start = lazy_step(palette, colours[:FEW])(lazy_step(colours[:FEW], palette[:FEW])(rough))
    there, back = lazy_step(colours, palette), lazy_step(palette, colours)
    potential, seconds = sinkhorn("numkern", there, back, start, REFINEMENTS)
    print(f"numkern {seconds:.2f} s")

    print(f"each pixel moves to the mean colour that it is sent to: {unstored(pixels, palette)}", flush=True)
    result = nk.softmax_matmul(log_kernel(pixels, palette, potential), palette).reshape(source.shape)
    picture.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * np.hstack([source, target, result])).round().astype(np.uint8)).save(picture)
    print(f"saved {picture}: the source, the target, and the source in the target's colours")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output/colour_transfer.png"))
