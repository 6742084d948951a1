"""A pytest plugin that puts our functions in the place of SciPy's, and reports how often each was called."""

import collections
import functools
import json

import scipy._lib._array_api
import scipy.special

import numkern as nk

NAMES = "logsumexp", "softmax", "log_softmax"
calls = collections.Counter()


def _counted(op):
    @functools.wraps(op)
    def counted(*args, **options):
        calls[op.__name__] += 1
        return op(*args, **options)

    return counted


def pytest_configure():
    # Newer tests look the function up in this table, to learn which kinds of array it takes.
    capabilities = getattr(scipy._lib._array_api, "xp_capabilities_table", {})
    for name in NAMES:
        theirs, ours = getattr(scipy.special, name), _counted(getattr(nk, name))
        if theirs in capabilities:
            capabilities[ours] = capabilities[theirs]
        setattr(scipy.special, name, ours)


def pytest_terminal_summary(terminalreporter):
    passed = len(terminalreporter.stats.get("passed", ()))
    terminalreporter.write_line(f"numkern: {json.dumps({'passed': passed, 'calls': calls})}")
