"""What the pickles in this folder hold. Each file was written by the release that it is named after.

To add a release, run this from the repository's root with that release on the path:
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


def class_for(module, given):
    name = "LowRankMultivariateNormal" if "cov_diag" in given else "MultivariateNormal"
    return getattr(importlib.import_module(module), name)


if __name__ == "__main__":
    objects = {"sparse rows": importlib.import_module("numkern").SparseRows(*SPARSE_ROWS)}
    for module in MODULES:
        for name, given in (GAUSSIANS | SINGULAR).items():
            gaussian = class_for(module, given)(**given)
            objects[module, name] = gaussian, gaussian.expand(EXPANDED), np.asarray(gaussian.entropy())
    with (FOLDER / f"{sys.argv[1]}.pickle").open("xb") as file:
        pickle.dump(objects, file, protocol=4)
