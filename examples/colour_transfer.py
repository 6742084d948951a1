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

COLOURS = 1000  # sampled from each photograph
BLUR = 0.01  # the entropic regularisation, in squared RGB distance
ITERATIONS = 100
PIXELS_AT_ONCE = 4096


def log_kernel(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.asarray(cdist(source, target, "sqeuclidean") / -BLUR)


def scipy_logsumexp(scores: np.ndarray, axis: int, bias: np.ndarray) -> np.ndarray:
    """SciPy has no `bias`, so it needs the sum as an array."""
    return np.asarray(scipy.special.logsumexp(scores + bias, axis=axis))


def sinkhorn(name: str, logsumexp: Callable[..., np.ndarray], scores: np.ndarray) -> tuple[np.ndarray, float]:
    """The target colours' log-potentials, which balance the transport plan, and the seconds taken."""
    potential = np.zeros(COLOURS)
    for axis, bias in (1, potential), (0, potential[:, None]):
        logsumexp(scores, axis=axis, bias=bias)  # numkern compiles on first use
    start = time.perf_counter()
    for iteration in range(1, ITERATIONS + 1):
        source_potential = -logsumexp(scores, axis=1, bias=potential)
        potential = -logsumexp(scores, axis=0, bias=source_potential[:, None])
        if iteration % 25 == 0:
            print(f"  {name}: iteration {iteration} of {ITERATIONS}", flush=True)
    return potential, time.perf_counter() - start


def recolour(pixels: np.ndarray, palette: np.ndarray, potential: np.ndarray) -> np.ndarray:
    """Move each pixel to the mean of the colours that the plan sends it to."""
    batches = np.split(pixels, range(PIXELS_AT_ONCE, len(pixels), PIXELS_AT_ONCE))
    return np.concatenate(
        [nk.softmax(log_kernel(each, palette), axis=1, bias=potential) @ palette for each in batches]
    )


def main(picture: Path) -> None:
    print("Colour transfer by Sinkhorn's iteration (the first run also compiles)", flush=True)
    source, target = (load_sample_image(name) / 255 for name in ("china.jpg", "flower.jpg"))
    rng = np.random.default_rng(0)
    colours, palette = (
        rng.choice(photo.reshape(-1, 3), COLOURS, replace=False) for photo in (source, target)
    )

    scores = log_kernel(colours, palette)
    potential, seconds = sinkhorn("numkern", nk.logsumexp, scores)
    scipy_potential, scipy_seconds = sinkhorn("SciPy", scipy_logsumexp, scores)
    difference = np.abs(potential - scipy_potential).max()
    print(f"numkern {seconds:.2f} s, SciPy {scipy_seconds:.2f} s: {scipy_seconds / seconds:.1f}x as fast")
    print(f"the potentials differ by at most {difference:.1e}")

    result = recolour(source.reshape(-1, 3), palette, potential).reshape(source.shape)
    picture.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * np.hstack([source, target, result])).round().astype(np.uint8)).save(picture)
    print(f"saved {picture}: the source, the target, and the source in the target's colours")
    if not difference < 1e-9:
        sys.exit("numkern and SciPy disagree")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output/colour_transfer.png"))
