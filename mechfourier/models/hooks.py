"""Attaching edits and readers to a model, and the record of what is attached."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from mechfourier.core.edit import Edit, Point
from mechfourier.core.errors import InputError
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.layout import Layout, mask_from_padding

# Hooks from these modules are how a model is wired, and change nothing.
_WIRING = ("mechfourier.models.hooked", "transformer_lens.model_bridge", "transformers.")
# The only part of a Bridge that wires with TransformerLens hooks. Its other parts add them on a user's behalf.
_BRIDGE_SETUP = "transformer_lens.model_bridge.component_setup"


@dataclass(frozen=True)
class RunningBatch:
    """The batch that an analysis is running now.

    Attributes:
        rows: For each row of the batch, which of the problems, texts, images or clips that you passed it holds.
        attention_mask: 1 on real positions, 0 on padding. None where nothing is padded.
    """

    rows: list[int]
    attention_mask: Tensor | None


@dataclass
class Record:
    """What mechfourier has going on in one model."""

    edits: list[Edit] = field(default_factory=list)
    hook_ids: set[int] = field(default_factory=set)
    batch: RunningBatch | None = None
    layout: Layout | None = None
    """Set by our own runs."""
    seen_mask: Tensor | None = None
    """Seen in the latest forward pass, whoever started it."""


_RECORDS: WeakKeyDictionary[nn.Module, Record] = WeakKeyDictionary()


def record_of(model: nn.Module) -> Record:
    return _RECORDS.setdefault(model, Record())


def apply_edit(edit: Edit, point: Point, x: Tensor, layout: Callable[[], Layout | None]) -> Tensor:
    def changed(vectors: Tensor) -> Tensor:
        new = edit.function(vectors, point)
        if not isinstance(new, Tensor) or new.shape != vectors.shape:
            raise InputError(f"{edit.label} must return a tensor of the shape that it is given, {list(vectors.shape)}.")
        return new.to(x.dtype)

    if edit.positions == "all":
        return changed(x)
    known = layout() or Layout.of_mask(torch.ones(x.shape[:2]))
    chosen = known.select(edit.positions, x.shape[1])
    if chosen.shape != x.shape[:2]:
        raise InputError(f"The attention mask covers {list(chosen.shape)}, but the batch is {list(x.shape[:2])}.")
    if not chosen.any():  # A shared prefix has no last position, and many functions refuse an empty tensor.
        return x
    chosen = chosen.to(x.device)
    return x.index_put((chosen,), changed(x[chosen]))


@contextmanager
def tapped(anatomy: Anatomy, module: Any, function: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Call `function` on a module's output, after the hooks that it already has."""
    record, lens_handle = record_of(anatomy.model), None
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
def intercepted(anatomy: Anatomy, module: nn.Module, function: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Call `function` on a module's (args, kwargs) before it runs."""
    record = record_of(anatomy.model)
    with module.register_forward_pre_hook(lambda _, args, kwargs: function(args, kwargs), with_kwargs=True) as handle:
        record.hook_ids.add(handle.id)
        try:
            yield
        finally:
            record.hook_ids.discard(handle.id)


@contextmanager
def attached(anatomy: Anatomy, edits: Iterable[Edit]) -> Iterator[None]:
    record = record_of(anatomy.model)

    def layout() -> Layout | None:
        return record.layout or (None if record.seen_mask is None else Layout.of_mask(record.seen_mask))

    with ExitStack() as stack:
        for edit in edits:
            record.edits.append(edit)
            stack.callback(record.edits.remove, edit)
            for point in edit.points:
                function = lambda x, edit=edit, point=point: apply_edit(edit, point, x, layout)  # noqa: E731
                stack.enter_context(tapped(anatomy, anatomy.tap(point), function))
        yield


@contextmanager
def watching_masks(anatomy: Anatomy) -> Iterator[None]:
    """Note the attention mask of every forward pass, so that edits find each row's real tokens."""
    record = record_of(anatomy.model)
    pad_id = getattr(anatomy.model.tokenizer, "pad_token_id", None)
    keeps_bos = anatomy.model.cfg.default_prepend_bos and pad_id == getattr(anatomy.model.tokenizer, "bos_token_id", -1)

    def see_tokens(args: Any, kwargs: Any) -> None:
        mask, tokens = kwargs.get("attention_mask"), args[0] if args else kwargs.get("input_ids")
        if mask is None and tokens is not None:
            cache = kwargs.get("past_key_values")
            past = 0 if cache is None else cache.get_seq_length()
            mask = mask_from_padding(tokens, None if past else pad_id, keeps_bos)
            mask = nn.functional.pad(mask, (past, 0), value=True)
        record.seen_mask = mask

    def see_block_mask(_args: Any, kwargs: Any) -> None:
        if kwargs.get("attention_mask") is not None:
            record.seen_mask = kwargs["attention_mask"]

    def forget(_x: Any = None) -> None:
        record.seen_mask = None

    with ExitStack() as stack:
        stack.callback(forget)
        if anatomy.modality == "text" and anatomy.plain is not None:
            stack.enter_context(intercepted(anatomy, anatomy.plain, see_tokens))
        elif anatomy.plain is None:  # run_with_hooks calls forward directly, so only inner modules see a pass.
            stack.enter_context(intercepted(anatomy, anatomy.model.embed, see_tokens))
            stack.enter_context(tapped(anatomy, anatomy.model.unembed, forget))
            for block in anatomy.blocks:
                stack.enter_context(intercepted(anatomy, block, see_block_mask))
        yield


def _added_hooks(anatomy: Anatomy) -> Iterator[tuple[dict[int, Any], int]]:
    """Every forward hook that is not wiring, as (the dictionary that holds it, its id)."""
    tables = [table for module in anatomy.modules for table in (module._forward_hooks, module._forward_pre_hooks)]
    tables += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    handles = [handle for module in anatomy.modules if isinstance(module, HookPoint) for handle in module.fwd_hooks]
    wiring = {handle.hook.id for handle in handles if _home_of(getattr(handle, "user_hook", None)) == _BRIDGE_SETUP}
    for table in tables:
        for key, hook in table.items():
            if key not in wiring and not _home_of(hook).startswith(_WIRING):
                yield table, key


def _home_of(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def has_foreign_hooks(anatomy: Anatomy) -> bool:
    ours = record_of(anatomy.model).hook_ids
    return any(key not in ours for _, key in _added_hooks(anatomy))


@contextmanager
def suspended(anatomy: Anatomy) -> Iterator[None]:
    """Run the bare model: no edit of ours and no hook of the user's fires."""
    added, record = list(_added_hooks(anatomy)), record_of(anatomy.model)
    saved = [(table, dict(table)) for table in {id(table): table for table, _ in added}.values()]
    try:
        _RECORDS[anatomy.model] = Record()
        for table, key in added:
            del table[key]
        yield
    finally:
        _RECORDS[anatomy.model] = record
        for table, hooks in saved:
            wired_meanwhile = dict(table)
            table.clear()
            table.update(hooks | wired_meanwhile)


@contextmanager
def setting(record: Record, **values: Any) -> Iterator[None]:
    saved = {name: getattr(record, name) for name in values}
    try:
        vars(record).update(values)
        yield
    finally:
        vars(record).update(saved)


@contextmanager
def evaluating(anatomy: Anatomy) -> Iterator[None]:
    """No dropout and no graph, with each module's own mode put back afterwards."""
    training = [module for module in anatomy.modules if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def model_facts(anatomy: Anatomy) -> dict[str, Any]:
    """For a result's provenance: the model, and what was acting on it."""
    active = [edit.label for edit in record_of(anatomy.model).edits] + ["other hooks"] * has_foreign_hooks(anatomy)
    settings = {"dtype": anatomy.dtype, "prepend_bos": anatomy.model.cfg.default_prepend_bos}
    return {"model": anatomy.name, **settings, "active": active}


def numbers_in_use(anatomy: Anatomy, numbers: Any) -> Any:
    """The number space asked for, or else that of an active filter, so that lens, filter and score agree."""
    active = (edit.numbers for edit in record_of(anatomy.model).edits)
    return next((chosen for chosen in (numbers, *active) if chosen is not None), None)
