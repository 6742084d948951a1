"""Save the inputs, value and derivatives of every declared example, for another kind of machine to match.

`make test` holds this machine's results to independent references, most of which are too slow to emulate.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from numkern._commands.cases import CASES
from numkern._commands.places import CPU

SLICES = 9, 300  # for an op on slices, which declares no shapes


def shape_of(case):
    return case.shapes[0] if case.shapes else SLICES


def answers(case, inputs, dtype):
    """The arrays of each result, by its name."""
    arrays, g = inputs
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    calls = case.calls(arrays, g.astype(dtype), case.settings(shape_of(case), 1, CPU.put))
    return {name: [np.asarray(CPU.get(result)) for result in call()] for name, call in calls.items()}


if __name__ == "__main__":
    saved = {}
    for name, case in CASES.items():
        inputs = case.inputs(shape_of(case), 1, np.dtype(np.float32))  # which both precisions hold exactly
        saved[name] = inputs, answers(case, inputs, np.float64)
    Path(sys.argv[1]).parent.mkdir(exist_ok=True)
    Path(sys.argv[1]).write_bytes(pickle.dumps(saved))
