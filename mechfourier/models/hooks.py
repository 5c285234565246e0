"""Attaching edits and readers to a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from mechfourier.core.edit import Change, Edit, Owners, Point, Rewiring
from mechfourier.core.errors import InputError
from mechfourier.models.backends import Backend
from mechfourier.models.layout import Layout
from mechfourier.models.record import record_of


def unpadded(x: Tensor) -> Layout:
    return Layout.of_mask(torch.ones(x.shape[:2]))


def apply_edit(edit: Edit, point: Point, layout_for: Callable[[Tensor], Layout], x: Tensor) -> Tensor:
    """The activation `x`, `[batch, pos, ...]`, with the edit made at its positions."""
    if edit.everywhere:
        return _changed(edit, point, x)
    layout = layout_for(x)
    slots = layout.slots(edit.positions)[:, -x.shape[1] :]  # Earlier columns are in a key-value cache.
    if layout.example is not None and len(x) > len(slots):  # Several conditions, stacked along the batch.
        return torch.cat([apply_edit(edit, point, layout_for, copy) for copy in x.split(len(slots))])
    if slots.shape != x.shape[:2]:
        raise InputError(f"The attention mask covers {list(slots.shape)}, but the batch is {list(x.shape[:2])}.")
    chosen = slots >= 0
    if not chosen.any():  # A shared prefix has no last position, and many functions refuse an empty tensor.
        return x
    more = () if edit.examples is None else (Owners(_examples(edit, layout, chosen), slots[chosen]),)
    rows, columns = (index.to(x.device) for index in chosen.nonzero(as_tuple=True))
    new = _changed(edit, point, x[rows, columns], *more)
    return new.reshape(x.shape) if len(rows) == chosen.numel() else x.index_put((rows, columns), new)


def _changed(edit: Edit, point: Point, vectors: Tensor, *more: Owners) -> Tensor:
    new = edit.function(vectors, point, *more)
    check_same_shape(edit.label, new, vectors)
    return new.to(vectors.dtype)


def check_same_shape(label: str, new: Any, given: Tensor) -> None:
    if not isinstance(new, Tensor) or new.shape != given.shape:
        raise InputError(f"{label} must return a tensor of the shape that it is given, {list(given.shape)}.")


def _examples(edit: Edit, layout: Layout, chosen: Tensor) -> Tensor:
    if layout.example is None:
        check_examples(edit, len(chosen))
    examples = torch.arange(len(chosen))[:, None] if layout.example is None else layout.example
    examples, lengths = (
        values.expand_as(layout.index)[:, -chosen.shape[1] :][chosen] for values in (examples, layout.length)
    )
    if edit.examples is not None and examples.max() >= edit.examples:  # An exported hook, on more rows than it has.
        check_examples(edit, int(examples.max()) + 1)
    if edit.lengths is not None and (differs := torch.tensor(edit.lengths)[examples] != lengths).any():
        row = int(examples[differs][0])
        raise InputError(
            f"{edit.label} pairs tokens one by one, but row {row} has {int(lengths[differs][0])} and its source "
            f"{edit.lengths[row]}. Give rows of equal length, or name the positions."
        )
    return examples


def check_examples(edit: Edit, count: int) -> None:
    if edit.examples not in (None, count):
        raise InputError(f"{edit.label} gives each of {edit.examples:,} rows its own state, but there are {count:,}.")


@contextmanager
def tapped(backend: Backend, module: Any, function: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Call `function` on a module's output, after the hooks that it already has."""
    record, lens_handle = record_of(backend.model), None
    if isinstance(module, HookPoint):
        # Permanent, so that the user's reset_hooks() cannot quietly end an intervention.
        module.add_hook(lambda x, hook: function(x), is_permanent=True)
        lens_handle = module.fwd_hooks[-1]
        handle = lens_handle.hook
    else:
        handle = module.register_forward_hook(lambda _module, _args, x: function(x))
    record.hook_ids.add(handle.id)
    try:
        yield
    finally:
        handle.remove()
        record.hook_ids.discard(handle.id)
        if lens_handle is not None:
            module.fwd_hooks = [other for other in module.fwd_hooks if other is not lens_handle]


@contextmanager
def intercepted(backend: Backend, module: nn.Module, function: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Call `function` on a module's (args, kwargs) before it runs."""
    record = record_of(backend.model)
    with module.register_forward_pre_hook(lambda _, args, kwargs: function(args, kwargs), with_kwargs=True) as handle:
        record.hook_ids.add(handle.id)
        try:
            yield
        finally:
            record.hook_ids.discard(handle.id)


@contextmanager
def attached(backend: Backend, changes: Iterable[Change]) -> Iterator[None]:
    """Make the changes, in order, and keep them on the model's record meanwhile."""
    record = record_of(backend.model)

    def layout_for(x: Tensor) -> Layout:
        if record.running is not None:
            return record.running.layout_for(x)
        return record.seen or unpadded(x)

    with ExitStack() as stack:
        for change in changes:
            record.changes.append(change)
            stack.callback(record.changes.remove, change)
            if isinstance(change, Rewiring):
                stack.enter_context(change.applied())
                continue
            for point in change.points:
                stack.enter_context(tapped(backend, backend.tap(point), partial(apply_edit, change, point, layout_for)))
        yield
