"""One forward pass that computes only what is asked of it, and never hands on a NaN."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Condition, Point
from mechfourier.core.errors import InputError
from mechfourier.models.backends import Backend
from mechfourier.models.backends.parts import unwrapped
from mechfourier.models.backends.torch_internals import all_replaced, is_diverted
from mechfourier.models.hooks import attached, intercepted, tapped
from mechfourier.models.interrupts import interruptibly, orderly_interrupts
from mechfourier.models.layout import Pass
from mechfourier.models.precision import widened
from mechfourier.models.products import fastest_products, tokens_in
from mechfourier.models.record import record_of, setting

Readers = Mapping[Point, Callable[[Tensor], None]]
_MOST_LOGITS = 2**24
_LONGEST_UNFUSED = 2048  # Attention that is spelt out holds several patterns of this many tokens squared for each head.


class NotFiniteError(InputError):
    """A run gave NaN or infinity. `row` is the first row of its batch that did, where that is known."""

    row: int | None = None


class _EverythingRead(Exception):  # noqa: N818 (not an error)
    """Ends a forward pass early."""


@dataclass(frozen=True)
class LazyLogits:
    """Logits that would be too large to hold at once. `logits[start:stop]` computes those rows, in at least fp32.

    Attributes:
        states: What the unembedding is given, with a row for each scored position.
    """

    backend: Backend
    states: Float[Tensor, "row width"]

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: slice) -> Float[Tensor, "row token"]:
        backend, states = self.backend, self.states[rows]
        products = fastest_products(backend.device, backend.dtype, len(states), backend.d_model)
        head = all_replaced(backend.fast_linears([unwrapped(backend.unembedding)]))
        with torch.set_grad_enabled(states.requires_grad), products, head:
            logits = backend.unembedding(states[None])[0]
        if backend.logit_factor != 1:
            logits = logits * backend.logit_factor
        if cap := backend.soft_cap:
            logits = cap * torch.tanh(logits / cap)
        _Trail(backend).check(logits)
        return widened(logits)


def forward(
    backend: Backend,
    inputs: Pass,
    *,
    edits: Condition = (),
    readers: Readers | None = None,
    needed: Tensor | None = None,
) -> Tensor:
    """The output at the scored positions, one row each. Readers see their points after the edits.

    `needed` marks all the positions that are scored or read, in one copy of the batch. The last block skips the rest.
    """
    trail = _Trail(backend)
    with orderly_interrupts(), ExitStack() as stack:
        if narrow := _unembeds_only_scored(backend, inputs):
            stack.enter_context(_before_unembedding(backend, lambda x: pick(x, inputs.scored)[None]))
        output = _run(backend, inputs, edits, readers or {}, needed, trail, stop=False)
    output = output[0] if narrow else pick(output, inputs.scored)
    trail.check(output)
    return output


def forward_lazily(backend: Backend, inputs: Pass, **options: Any) -> Tensor | LazyLogits:
    """`forward`, but logits that are large are left to be computed as they are asked for."""
    scored = torch.zeros(0, dtype=torch.bool) if inputs.scored is None else inputs.scored
    is_large = _unembeds_only_scored(backend, inputs) and int(scored.sum()) * backend.n_logits > _MOST_LOGITS
    if not is_large or is_diverted(unwrapped(backend.unembedding)):
        return forward(backend, inputs, **options)
    states: list[Tensor] = []

    def keep(x: Tensor) -> Tensor:
        states.append(pick(x, inputs.scored))
        return x

    last = scored & (scored.flatten().cumsum(0).view_as(scored) == scored.sum())
    with _before_unembedding(backend, keep):
        own = forward(backend, replace(inputs, scored=last), **options)
    lazy = LazyLogits(backend, states[0])
    # The model's own last row shows whether anything else acts on its logits. A NaN's row is named by a whole run.
    if states[0].isfinite().all() and torch.allclose(lazy[-1:], widened(own), rtol=4 * torch.finfo(own.dtype).eps):
        return lazy
    return forward(backend, inputs, **options)


def read(
    backend: Backend, inputs: Pass, readers: Readers, *, edits: Condition = (), needed: Tensor | None = None
) -> None:
    """Run as far as the last point that is read."""
    trail = _Trail(backend)
    with orderly_interrupts(), suppress(_EverythingRead):
        _run(backend, inputs, edits, readers, needed, trail, stop=inputs.shortcuts)
    trail.check()


def pick(x: Tensor, chosen: Tensor | None) -> Tensor:
    return x if chosen is None else x[chosen.to(x.device)]


def _unembeds_only_scored(backend: Backend, inputs: Pass) -> bool:
    return inputs.shortcuts and inputs.scored is not None and backend.head in ("causal", "masked")


def _before_unembedding(backend: Backend, function: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    return intercepted(backend, backend.unembedding, lambda args, kwargs: ((function(args[0]), *args[1:]), kwargs))


def _run(
    backend: Backend,
    inputs: Pass,
    edits: Condition,
    readers: Readers,
    needed: Tensor | None,
    trail: "_Trail",
    *,
    stop: bool,
) -> Tensor:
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
        # In half precision fused kernels round too differently to call them the same, but a long text needs them.
        is_long = backend.modality == "text" and inputs.main.shape[1] > _LONGEST_UNFUSED
        if is_long or (inputs.shortcuts and backend.dtype.itemsize >= 4):
            stack.enter_context(backend.fused(needed))
        if inputs.shortcuts:
            tokens = tokens_in(inputs.main)
            stack.enter_context(fastest_products(backend.device, backend.dtype, tokens, backend.d_model))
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
