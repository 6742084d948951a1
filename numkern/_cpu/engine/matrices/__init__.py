"""Run a formula for one matrix over a batch, with a different item in each lane.

An operand that all the lanes share is read where it lies, one number for all. Any other is first transposed
into a buffer, entry by entry. So many points under one matrix and many small matrices are the same code.
"""

from .kernel import plan

__all__ = ["plan"]
