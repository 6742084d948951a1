"""Compiling and importing on first use, safely beside Ctrl-C and `fork`."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from .numba_internals import compiler_lock

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles or imports would inherit locks that nobody releases.
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=compiler_lock.release,
    )


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    handler, pending = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *received: pending.append(received))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """A short stretch that a fork or Ctrl-C waits for, because Numba does not survive being left halfway."""
    with _interrupt_deferred(), compiler_lock:
        yield
