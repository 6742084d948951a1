"""The ways in which a call on chains can run, each forced on small input."""

from math import inf

from numkern._op_types.batched.chains import op, points, sequences, sweeps

ROUTES = "small", "whole", "pieces", "wide"


def take_route(route, monkeypatch):
    monkeypatch.setattr(op, "_SMALL_WORK", inf if route == "small" else 0)
    monkeypatch.setattr(points, "_UNROLLED_STEPS", 0)
    if route == "pieces":
        monkeypatch.setattr(sequences, "piece_steps", lambda device, count, steps, states: min(steps, 2))
    if route == "wide":
        monkeypatch.setattr(sweeps, "FEW_STATES", 0)
        monkeypatch.setattr(sweeps, "is_wide", lambda *sizes: True)
        monkeypatch.setattr(sweeps, "is_wide_for_maxima", lambda *sizes: True)
