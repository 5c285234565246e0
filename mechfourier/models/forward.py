"""One forward pass that computes only what is asked of it, and never hands on a NaN."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Condition, Point
from mechfourier.core.errors import InputError
from mechfourier.models.backends import Backend
from mechfourier.models.hooks import attached, intercepted, tapped
from mechfourier.models.interrupts import interruptibly, orderly_interrupts
from mechfourier.models.layout import Pass
from mechfourier.models.record import record_of, setting

Readers = Mapping[Point, Callable[[Tensor], None]]


class NotFiniteError(InputError):
    """A run gave NaN or infinity. `row` is the first row of its batch that did, where that is known."""

    row: int | None = None


class _EverythingRead(Exception):  # noqa: N818 (not an error)
    """Ends a forward pass early."""


def forward(backend: Backend, inputs: Pass, *, edits: Condition = (), readers: Readers | None = None) -> Tensor:
    """The output at the scored positions, one row each. Readers see their points after the edits."""
    narrow = inputs.shortcuts and inputs.scored is not None and backend.head in ("causal", "masked")

    def keep_scored(args: Any, kwargs: Any) -> Any:
        return (pick(args[0], inputs.scored)[None], *args[1:]), kwargs

    trail = _Trail(backend)
    with orderly_interrupts(), ExitStack() as stack:
        if narrow:
            stack.enter_context(intercepted(backend, backend.unembedding, keep_scored))
        output = _run(backend, inputs, edits, readers or {}, trail, stop=False)
    output = output[0] if narrow else pick(output, inputs.scored)
    trail.check(output)
    return output


def read(backend: Backend, inputs: Pass, readers: Readers, *, edits: Condition = ()) -> None:
    """Run as far as the last point that is read."""
    trail = _Trail(backend)
    with orderly_interrupts(), suppress(_EverythingRead):
        _run(backend, inputs, edits, readers, trail, stop=inputs.shortcuts)
    trail.check()


def pick(x: Tensor, chosen: Tensor | None) -> Tensor:
    return x if chosen is None else x[chosen.to(x.device)]


def _run(backend: Backend, inputs: Pass, edits: Condition, readers: Readers, trail: "_Trail", *, stop: bool) -> Tensor:
    unread = set(readers)

    def see(point: Point, x: Tensor) -> None:
        trail.note(point, x, is_read=point in readers)
        if point in readers:
            readers[point](x)
            unread.discard(point)
            if stop and not unread:
                raise _EverythingRead

    stream = [point for point in backend.points(["embed", "resid"]) if backend.hook_name(point)]
    with ExitStack() as stack:
        stack.enter_context(setting(record_of(backend.model), running=inputs))
        stack.enter_context(attached(backend, edits))
        for point in dict.fromkeys([*stream, *readers]):
            stack.enter_context(tapped(backend, backend.tap(point), partial(see, point)))
        if inputs.shortcuts:
            stack.enter_context(backend.fused())
        output = interruptibly(backend.run, inputs.main, inputs.options)
    if unread:
        site, layer = min(unread, key=str)
        raise InputError(f"The {site!r} hook of layer {layer} never ran on {backend.name}, so it cannot be read.")
    return output


class _Trail:
    """The sum of each row at each layer of one pass, which is looked at only if the pass ends badly."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sums: list[tuple[Point, Tensor]] = []
        self._handed_on: list[Tensor] = []

    def note(self, point: Point, x: Tensor, *, is_read: bool) -> None:
        sums = x.detach().sum(tuple(range(1, x.ndim)), dtype=torch.promote_types(x.dtype, torch.float32))
        self._sums.append((point, sums))
        if is_read:
            self._handed_on.append(sums)

    def check(self, output: Tensor | None = None) -> None:
        if output is not None and output.numel():
            # The largest, since a logit of minus infinity is only a token ruled out.
            self._handed_on.append(output.detach().amax(-1))
        if all(bool(values.isfinite().all()) for values in self._handed_on):
            return
        point, sums = next(((point, sums) for point, sums in self._sums if not sums.isfinite().all()), (None, None))
        backend = self._backend
        if point is None:
            where = "its head, after the last layer"
        else:
            where = f"its {point.site!r} site" if point.layer is None else f"layer {point.layer}"
        if backend.dtype == torch.float16:
            remedy = "In fp16 that is usually overflow: load the model with dtype='float32' or 'bfloat16'."
        else:
            remedy = "Check the weights there, and any intervention or hook that acts on it."
        error = NotFiniteError(
            f"{backend.name} computes values that are not finite (NaN or infinity), first in {where}. {remedy}"
        )
        error.row = None if sums is None else int((~sums.isfinite()).nonzero()[0])
        raise error
