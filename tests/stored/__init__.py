"""What the pickles in this folder hold. Each file was written by the release that it is named after.

To add a release, run this from the repository's root with that release alone on the path:
`python tests/stored/__init__.py RELEASE`. Never write an existing file again.
"""

import importlib
import pickle
import sys
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
MODULES = "numkern", "numkern.autograd", "numkern.dask"
EXPANDED = 3, 2

_LOC = np.array([[1.0, -2], [0.5, 3]])
_MATRIX = np.array([[2.0, 0.5], [0.5, 1]])
GAUSSIANS = {
    "covariance": {"loc": _LOC, "covariance_matrix": _MATRIX},
    "precision": {"loc": _LOC.astype("f4"), "precision_matrix": _MATRIX.astype("f4")},
    "tril": {"loc": _LOC, "scale_tril": np.tril(_MATRIX)},
    "low rank": {"loc": _LOC, "cov_factor": _MATRIX[:, :1], "cov_diag": _MATRIX[1]},
}
# Later releases refuse to build these. The last is not even semidefinite once its triangles are averaged.
SINGULAR = {
    "singular covariance": {"loc": _LOC, "covariance_matrix": np.full((2, 2), 2.0)},
    "singular precision": {"loc": _LOC, "precision_matrix": np.full((2, 2), 2.0)},
    "lopsided covariance": {"loc": _LOC, "covariance_matrix": np.array([[1, 1 + 1e-9], [1, 1 + 1e-12]])},
}
SPARSE_ROWS = np.array([0, 2]), _MATRIX, (4, 2)


# The first release had none of the rest.
FIRST = "386c7a9"
LATER_GAUSSIANS = {
    "diagonal": {"loc": _LOC, "cov_diag": _MATRIX[0]},
    "one variable": {"loc": _LOC[:, :1].astype("f4"), "cov_diag": np.float32([3])},
}
LINE = np.array([[1.0, 2], [2, 4]])
TO_A_PLANE = np.array([[1.0, 0], [1, 1e-9], [2, 1e-9]])  # whose covariance alone would say that it is a line
LABELS, LENGTHS = np.array([2, 0, 2, 2, 0]), np.array([2, 0, 3])


def class_for(module, given):
    name = "DiagonalNormal" if "cov_diag" in given else "MultivariateNormal"
    return getattr(
        importlib.import_module(module), "LowRankMultivariateNormal" if "cov_factor" in given else name
    )


def _gaussians(module):
    full, diagonal = class_for(module, {}), class_for(module, {"cov_diag"})
    made = {name: class_for(module, given)(**given) for name, given in (GAUSSIANS | LATER_GAUSSIANS).items()}
    made["line"] = full(_LOC, LINE, allow_singular=True)
    if module != "numkern.dask":  # whose results hold Dask's graphs, which do not outlive Dask's release
        prior = diagonal(_LOC, np.ones(2))
        made["plane"] = prior.transform(TO_A_PLANE)
        made["measured"] = prior.observe([[1.0, 0]], None, [0.0])[0]
    return made


if __name__ == "__main__":
    nk, earlier = importlib.import_module("numkern"), pickle.loads((FOLDER / f"{FIRST}.pickle").read_bytes())
    objects = {
        "sparse rows": nk.SparseRows(*SPARSE_ROWS),
        "labels": nk.Groups(LABELS, 4),
        "runs": nk.Groups.from_lengths(LENGTHS),
    }
    for module in MODULES:
        reopened = {name: earlier[module, name][0] for name in SINGULAR}
        for name, gaussian in (_gaussians(module) | reopened).items():
            objects[module, name] = gaussian, gaussian.expand(EXPANDED), np.asarray(gaussian.entropy())
    with (FOLDER / f"{sys.argv[1]}.pickle").open("xb") as file:
        pickle.dump(objects, file, protocol=4)
