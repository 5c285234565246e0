"""Attaching edits and readers to a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from mechfourier.core.edit import Change, Rewiring
from mechfourier.models.backends import Backend
from mechfourier.models.editing import apply_edit, unpadded
from mechfourier.models.layout import Layout
from mechfourier.models.record import record_of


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

    def is_on_record(change: Change) -> bool:
        return change in record.changes

    with ExitStack() as stack:
        for change in changes:
            record.changes.append(change)
            stack.callback(record.changes.remove, change)
            if isinstance(change, Rewiring):
                stack.enter_context(change.applied(partial(is_on_record, change)))
                continue
            for point in change.points:
                stack.enter_context(tapped(backend, backend.tap(point), partial(apply_edit, change, point, layout_for)))
        yield
