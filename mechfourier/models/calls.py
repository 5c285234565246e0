"""The layout of the user's call that an exported hook is running in."""

import inspect
from typing import Any

from torch import Tensor

from mechfourier.models.backends import Backend
from mechfourier.models.editing import unpadded
from mechfourier.models.layout import Layout, ending_in, mask_from_padding
from mechfourier.models.record import record_of


class CallLayouts:
    """A hook is shown only its activation, and must leave nothing on the model, so this looks up the call.

    No hook point carries the attention mask, and a user's mask need not follow from the padding tokens.
    """

    def __init__(self, backend: Backend, given: Layout | None) -> None:
        self._backend, self._given = backend, given
        self._layout: Layout | None = None

    def __call__(self, x: Tensor) -> Layout:
        record = record_of(self._backend.model)
        if record.running is not None:  # An analysis makes its own batches.
            return record.running.layout_for(x)
        if known := self._given or record.seen:
            return known
        if arguments := self._arguments():  # Gradient checkpointing runs layers again after the call.
            given = arguments.get("input", arguments.get("input_ids"))
            mask = self._mask(arguments.get("attention_mask"), given)
            self._layout = None if mask is None else ending_in(Layout.of_mask(mask), given)
        return self._layout or unpadded(x)

    def _arguments(self) -> dict[str, Any]:
        """Those of the model's running `forward`, and of the model inside it."""
        model, frame = self._backend.model, inspect.currentframe()
        owners, found = (model, getattr(model, "original_model", model)), dict[str, Any]()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "forward" and any(frame.f_locals.get("self") is owner for owner in owners):
                found |= {name: value for name, value in frame.f_locals.items() if value is not None}
        return found

    def _mask(self, mask: Tensor | None, given: Any) -> Tensor | None:
        backend = self._backend
        if backend.modality != "text" or mask is not None:
            return mask if backend.modality == "text" else None
        tokens = backend.model.to_tokens(given) if isinstance(given, list) and isinstance(given[0], str) else given
        if not backend.has_tokenizer or not isinstance(tokens, Tensor) or tokens.ndim != 2:
            return None
        pad_id = backend.tokenizer.pad_token_id
        return mask_from_padding(tokens, pad_id, backend.prepends_bos and pad_id == backend.tokenizer.bos_token_id)
