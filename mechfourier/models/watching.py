"""Following the user's own calls of a patched model, so that edits find the tokens that were meant."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.errors import MechFourierError
from mechfourier.core.options import current_options
from mechfourier.models.backends import Backend
from mechfourier.models.backends.torch_internals import added_hook_ids, replaced
from mechfourier.models.hooks import intercepted, tapped
from mechfourier.models.layout import Layout, ending_in, mask_from_padding
from mechfourier.models.record import record_of

_LOOKING_INSIDE = {"return_cache", "output_attentions"}


class _Watcher:
    """Works out the layout of each pass from its tokens, its mask, and the call that it is part of."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._record = backend, record_of(backend.model)
        self._pad_id = getattr(backend.model.tokenizer, "pad_token_id", None)
        self._keeps_bos = backend.prepends_bos and self._pad_id == backend.model.tokenizer.bos_token_id
        self._strings: list[str] = []
        self._generating = False
        self._passes = 0
        self._tokens: Tensor | None = None
        self._prompts: Layout | None = None

    def see_tokens(self, args: Any, kwargs: Any) -> None:
        if self._record.running is not None:  # Our own passes bring their layout.
            return
        mask, tokens = kwargs.get("attention_mask"), args[0] if args else kwargs.get("input_ids")
        self._passes, self._tokens = self._passes + 1, tokens
        if mask is None and tokens is not None:
            cache = kwargs.get("cache", kwargs.get("past_key_values"))  # From 5.24, transformers takes either.
            past = 0 if cache is None else cache.get_seq_length()
            mask = self._mask_of_strings(tokens)
            if mask is None:
                mask = mask_from_padding(tokens, None if past else self._pad_id, self._keeps_bos)
            mask = torch.nn.functional.pad(mask, (past, 0), value=True)
        self._see(mask)

    def see_mask(self, _args: Any, kwargs: Any) -> None:
        if self._record.running is None and kwargs.get("attention_mask") is not None:
            self._see(kwargs["attention_mask"])

    def forget(self, _output: Any = None) -> None:
        self._record.seen = None

    def noting_strings(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def noting(*args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.get("input")
            if isinstance(given, list) and all(isinstance(text, str) for text in given):
                self._strings = given
            return method(*args, **kwargs)

        return noting

    def noting_generation(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def generate(*args: Any, **kwargs: Any) -> Any:
            with self._generation():
                return method(*args, **kwargs)

        @wraps(method)
        def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with self._generation():
                yield from method(*args, **kwargs)

        return stream if inspect.isgeneratorfunction(inspect.unwrap(method)) else generate

    @contextmanager
    def _generation(self) -> Iterator[None]:
        self._generating, self._passes = True, 0
        try:
            yield
        finally:
            self._generating = False

    def _see(self, mask: Tensor | None) -> None:
        if mask is None:
            self._record.seen = None
            return
        layout = ending_in(Layout.of_mask(mask), self._tokens)
        if self._generating:
            # Positions go by the prompt at every step, or a step without a cache would drop the earlier edits.
            if self._passes <= 1 or self._prompts is None:
                self._prompts = layout
            layout = Layout(layout.index, self._prompts.length, known=self._prompts.known)
        self._record.seen = layout

    def _mask_of_strings(self, tokens: Tensor) -> Tensor | None:
        """If these tokens are the latest strings, padded on the right: their mask.

        The tokens alone cannot tell padding from an end token that a string really holds.
        """
        if len(self._strings) != len(tokens) or self._generating:
            return None
        encoded = self._backend.tokenizer(self._strings, add_special_tokens=False, verbose=False)["input_ids"]
        starts = (1, 0) if self._backend.prepends_bos else (0, 1)
        ends = []
        for row, ids in zip(tokens.tolist(), encoded, strict=True):
            end = next((start + len(ids) for start in starts if row[start : start + len(ids)] == ids), None)
            if end is None or any(token != self._pad_id for token in row[end:]):
                return None
            ends.append([end])
        return torch.arange(tokens.shape[1]) < torch.tensor(ends)


@contextmanager
def watching_calls(backend: Backend) -> Iterator[None]:
    """Keep the layout of the user's latest pass on the model's record."""
    if backend.modality != "text":
        yield
        return
    watcher, watched = _Watcher(backend), backend.watched()
    with ExitStack() as stack:
        stack.callback(watcher.forget)
        stack.enter_context(intercepted(backend, watched.tokens, watcher.see_tokens))
        for module in watched.masks:
            stack.enter_context(intercepted(backend, module, watcher.see_mask))
        if watched.end is not None:
            stack.enter_context(tapped(backend, watched.end, watcher.forget))
        wrappers = [
            (backend.model, name, watcher.noting_strings) for name in ("forward", "run_with_cache", "to_tokens")
        ]
        for owner in backend.generators:
            wrappers += [(owner, name, watcher.noting_generation) for name in ("generate", "generate_stream")]
        for owner, name, wrap in wrappers:
            if hasattr(type(owner), name):
                stack.enter_context(replaced(owner, name, wrap(getattr(owner, name))))
        yield


@contextmanager
def fusing_generation(backend: Backend) -> Iterator[None]:
    """Run the user's `generate` on fused kernels, which wins back the time that the edits take."""
    record = record_of(backend.model)

    def fusing(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def generate(*args: Any, **kwargs: Any) -> Any:
            looks_inside = kwargs.keys() & _LOOKING_INSIDE or not added_hook_ids(backend.modules) <= record.hook_ids
            if looks_inside or not current_options().fast:
                return method(*args, **kwargs)
            with backend.fused():
                return method(*args, **kwargs)

        return generate

    with ExitStack() as stack:
        if hasattr(type(backend.model), "generate") and backend.dtype.itemsize >= 4:
            stack.enter_context(replaced(backend.model, "generate", fusing(backend.model.generate)))
        yield


@contextmanager
def guarding_recomputation(backend: Backend) -> Iterator[None]:
    """Refuse a backward pass in which gradient checkpointing would run the blocks again under other hooks."""
    record, is_open = record_of(backend.model), True

    def guard(output: Any) -> None:
        values = output.values() if isinstance(output, dict) else [output]
        tensors = [x for x in values if isinstance(x, Tensor) and x.requires_grad]
        if not tensors or not backend.checkpoints_gradients:
            return
        seen = record.seen

        def check(_gradient: Tensor) -> None:
            if not is_open or not _same_layout(seen, record.seen):
                raise MechFourierError(
                    "Gradient checkpointing runs the layers again in the backward pass, but this forward pass's "
                    "interventions are no longer in place. Call backward() inside the `with mf.patched(...)` block "
                    "and before the next batch, or turn gradient checkpointing off."
                )

        for tensor in tensors:
            tensor.register_hook(check)

    with ExitStack() as stack:
        for module in (backend.watched().tokens, *map(backend.tap, backend.points(["resid"]))):
            stack.enter_context(tapped(backend, module, guard))
        try:
            yield
        finally:
            is_open = False


def _same_layout(first: Layout | None, second: Layout | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first.index, second.index)
