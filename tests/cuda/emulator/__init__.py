"""Run compiled PTX on the CPU, so that CUDA kernels can be tested without a GPU.

`parser` splits the text, `linker` lays it out as one list of steps, `instructions` says in C what each
instruction form means, `native` compiles each form once a process, and `scheduler.c` runs the threads.

Threads run one at a time, each as far as its next barrier or warp operation. A race therefore shows as a
difference between the two launch orders. A thread may wait for another block only by sleeping, and one
that spins is reported as a deadlock. Every write is seen at once, so a missing fence does not show.

The semantics follow the PTX manual and have not been compared with hardware. One known difference is that
ptxas may fuse a `mul` and an `add` that name no rounding mode, while here each is rounded.
"""

from .parser import UnsupportedPTX
from .program import Fault, Program, Region

__all__ = ["Fault", "Program", "Region", "UnsupportedPTX"]
