"""From what a user passes to what a kernel takes, on the device where the arrays live.

An op gathers its arrays as `Arguments`, and has `Operands` run a function that describes a `Task`
from their layouts. Describing, checking and planning happen once for each layout.
"""

from .arrays.arguments import Arguments
from .arrays.axes import as_axis, as_flag
from .arrays.out import Out
from .plans.launch import Operands, dispatch
from .plans.slicing import Slicing, slicing_of
from .plans.task import Input, Layout, Layouts, Result, Span, Task

__all__ = [
    "Arguments",
    "Input",
    "Layout",
    "Layouts",
    "Operands",
    "Out",
    "Result",
    "Slicing",
    "Span",
    "Task",
    "as_axis",
    "as_flag",
    "dispatch",
    "slicing_of",
]
