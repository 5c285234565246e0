"""`mf.patched`, which applies interventions together with ordinary hooks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from torch import Tensor

from mechfourier.core.edit import Edit
from mechfourier.core.errors import InputError
from mechfourier.interventions.intervention import Intervention
from mechfourier.models.backends import backend_of
from mechfourier.models.backends.base import Hook
from mechfourier.models.hooks import attached
from mechfourier.models.interrupts import interruptibly
from mechfourier.models.record import claimed, record_of, setting
from mechfourier.models.watching import fusing_generation, guarding_recomputation, watching_calls


@dataclass(frozen=True)
class RunningBatch:
    """The batch that an analysis is running now.

    Attributes:
        rows: For each row of the batch, which of the problems, texts, images or clips that you passed it holds.
        attention_mask: 1 on real positions, 0 on padding. None where nothing is padded.
    """

    rows: list[int]
    attention_mask: Tensor | None


@contextmanager
def patched(model: Any, *interventions: Intervention | Hook | list[Any]) -> Iterator[Any]:
    """Apply interventions and plain `(name, function)` hooks, in order, for the length of a `with` block.

    Blocks nest, and are undone whatever happens inside; several arguments do what as many nested blocks would. They
    reach mechfourier's analyses and your own calls of the model alike, and "last" is each row's last real token in
    both. While a block is open, other threads may not analyse the same model.

    Args:
        model: The TransformerLens model to change. It is left as it was when the block ends.
        *interventions: What to apply: interventions, ordinary `(hook name, function)` pairs, or lists of those.
    """
    backend = backend_of(model)
    steps = [step for given in interventions for step in steps_in(given)]
    for step in steps:
        if not isinstance(step, Intervention):
            check_hook(model, step, "patched")
    with ExitStack() as stack:
        record, is_watching = stack.enter_context(claimed(backend)), False
        stack.enter_context(setting(record, open_blocks=record.open_blocks + 1))
        stack.enter_context(guarding_recomputation(backend))
        stack.enter_context(fusing_generation(backend))
        for step in steps:
            if not isinstance(step, Intervention):
                stack.enter_context(model.hooks(fwd_hooks=[step]))
                continue
            change = interruptibly(step._bind_for_calls, backend)
            if isinstance(change, Edit) and not change.everywhere and not is_watching:
                stack.enter_context(watching_calls(backend))
                is_watching = True
            stack.enter_context(attached(backend, [change]))
        yield model


def steps_in(given: Any) -> list[Any]:
    """One intervention or hook, or several, as a list. A hook is a tuple too, but holds no intervention."""
    is_several = isinstance(given, tuple) and (not given or any(isinstance(step, Intervention) for step in given))
    return list(given) if is_several or isinstance(given, list) else [given]


def check_hook(model: Any, hook: Any, taker: str) -> None:
    if not (isinstance(hook, tuple) and len(hook) == 2 and callable(hook[1])):
        raise InputError(
            f"{taker} takes interventions, such as mf.low_pass(), and (hook name, function) pairs, not {brief(hook)}."
        )
    name = hook[0]
    if not (any(map(name, model.hook_dict)) if callable(name) else name in model.hook_dict or name in model.mod_dict):
        raise InputError(f"No hook point of this model matches {name!r}. model.hook_dict lists them.")


def current_batch(model: Any) -> RunningBatch:
    """From inside your own hook: the `rows` and the `attention_mask` of the batch that an analysis is running.

    Args:
        model: The model on which the hook runs.
    """
    running = record_of(model).running
    if running is None or running.examples is None:
        raise InputError("No mechfourier analysis is running a batch on this model. Call this from inside a hook.")
    mask = running.options.get("attention_mask")
    return RunningBatch(running.examples.tolist(), None if mask is None else mask.to(backend_of(model).device))
