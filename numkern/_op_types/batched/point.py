"""An op on batches of matrices at one point, on a device's arrays of one precision."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._dispatch.devices import Device
from ..._dispatch.plans.matrices import run
from ..._dispatch.plans.recording import step
from ..._ir.matrices import MatrixKernel
from ..._ir.typing import Array
from ..groups import Groups
from .signature import Batching

Arrays = dict[str, Array]


class Fault(NamedTuple):
    """What a kernel may find wrong with an item. The `message` may have a `{step}`."""

    message: str
    error: type[Exception] = ValueError
    is_numerical: bool = True  # if so, the item's results are NaN, and a tolerant call returns them


class Kernels(NamedTuple):
    """An op's matrix kernels.

    Each is complete for one item of any size, and takes all the op's arrays first, in their order.

    `vjp` then takes `g`, `jvp` a tangent for each differentiable array, and `hvp` both. The gradients are
    for every differentiable array. Any further results are work space. If there are `faults`, each kernel's
    last result is 0 or else `1 + k + len(faults) * step`, for `faults[k]`. To skip a gradient that is
    `optional`, give `vjp` a constant for each of those, which is 0 if it is not wanted.
    """

    value: MatrixKernel
    vjp: MatrixKernel | None = None
    jvp: MatrixKernel | None = None
    hvp: MatrixKernel | None = None
    faults: tuple[Fault, ...] = ()
    optional: tuple[str, ...] = ()


class Site(NamedTuple):
    """All that a `Point` is made from."""

    device: Device
    arrays: Arrays  # all of the op's, in `precision` and with their whole cores
    precision: np.dtype
    batching: Batching
    options: tuple[Any, ...]
    groups: Groups | None
    tolerant: bool
    kernels: Kernels
    corner: tuple[int, ...]  # as in `Call`


def raise_first_fault(site: Site, codes: Array) -> None:
    """`codes` is a kernel's last result, of the batch's shape."""
    step(partial(_raise_first, site.kernels.faults, site.tolerant, site.corner), site.device.download(codes))


def _raise_first(
    faults: tuple[Fault, ...], tolerant: bool, corner: tuple[int, ...], found: np.ndarray
) -> None:
    if not np.count_nonzero(found):
        return
    steps, kinds = np.divmod(found.astype(np.int64) - 1, len(faults))
    raised = found != 0
    if tolerant:
        raised &= ~np.array([fault.is_numerical for fault in faults])[kinds]
    if raised.any():
        item = np.unravel_index(np.argmax(raised), found.shape)
        index = tuple(np.add(item, corner or 0).tolist())
        fault, place = faults[kinds[item]], f", at batch index {index}" if item else ""
        raise fault.error(fault.message.format(step=steps[item]) + place)


class Point:
    """Runs the op's `Kernels` over the batch. A subclass has quicker ways for large calls.

    `g` has the value's shape with its whole core, and `v` has a tangent for every differentiable array. A
    gradient may keep batch axes that its argument lacks, and may be wider. All results are new arrays.
    """

    def __init__(self, site: Site) -> None:
        self.site = site

    def launch(
        self, kernel: MatrixKernel | None, *directions: Array, constants: tuple[float, ...] = ()
    ) -> tuple[Array, ...]:
        assert kernel is not None
        site = self.site
        try:
            found = run(site.device, kernel, *site.arrays.values(), *directions, constants=constants)
        except MemoryError as error:
            sizes = ", ".join(f"{name} = {size}" for name, size in site.batching.sizes.items())
            raise MemoryError(
                f"there is no memory to work on a batch of {site.batching.batch} with {sizes}"
            ) from error
        results = found if isinstance(found, tuple) else (found,)
        if site.kernels.faults:
            raise_first_fault(site, results[-1])
        return results

    def _by_name(self, gradients: tuple[Array, ...]) -> Arrays:
        names = (name for name, core in self.site.batching.signature.inputs.items() if not core.integers)
        return dict(zip(names, gradients, strict=False))

    def results(self) -> tuple[Array, ...]:
        return self.launch(self.site.kernels.value)

    def jvp(self, v: Arrays) -> Array:
        return self.launch(self.site.kernels.jvp, *v.values())[0]

    def vjp(self, g: Array, names: tuple[str, ...]) -> Arrays:
        """The gradients for `names` at least."""
        flags = tuple(float(name in names) for name in self.site.kernels.optional)
        return self._by_name(self.launch(self.site.kernels.vjp, g, constants=flags))

    def hvp(self, g: Array, v: Arrays, names: tuple[str, ...]) -> Arrays:
        return self._by_name(self.launch(self.site.kernels.hvp, g, *v.values()))
