"""numkern's caches of plans, which remember what was decided from constants that a test may patch."""

import sys

from numkern._dispatch.plans.shortcuts import Shortcuts
from numkern._op_types.linearize import Linearization
from numkern._op_types.op import DECLARED


def forget_plans():
    """A cache with a limit holds plans. One without holds compiled code, which stays."""
    Linearization._ahead_pays = True
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("numkern.")]
    for owner in (*modules, *DECLARED.values()):
        for each in list(vars(owner).values()):
            if isinstance(each, Shortcuts):
                each.known.clear()
                each._families.clear()
            elif hasattr(type(each), "cache_info") and each.cache_info().maxsize:
                each.cache_clear()
