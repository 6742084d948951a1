"""From what a user passes to what a kernel takes, on the device where the arrays live.

An op wraps its arrays in `Arguments` and runs a function that describes a `Task` from their layouts.
Describing, checking and planning happen once for each layout; a repeated call only looks the plan up.
"""

from .arguments import Arguments, dispatch
from .axes import as_axis, as_flag
from .slicing import Slicing, slicing_of
from .task import Input, Layout, Layouts, Result, Span, Task

__all__ = [
    "Arguments",
    "Input",
    "Layout",
    "Layouts",
    "Result",
    "Slicing",
    "Span",
    "Task",
    "as_axis",
    "as_flag",
    "dispatch",
    "slicing_of",
]
