"""One class for each kind of model. They alone know how a kind is built, and use other libraries' private names."""

from typing import Any

from mechfourier.core.errors import InputError
from mechfourier.models.backends.base import Backend
from mechfourier.models.backends.bridge import NativeBridge
from mechfourier.models.backends.hooked_transformer import HookedTransformer
from mechfourier.models.backends.hugging_face import HookedHuggingFace, head_of
from mechfourier.models.backends.parts import Parts
from mechfourier.models.hooked import HookedModel

__all__ = ["Backend", "Parts", "backend_of", "head_of"]


def backend_of(model: Any) -> Backend:
    """The backend for a TransformerLens model. It is cheap to build, and describes the model as it was then."""
    if not (hasattr(model, "run_with_hooks") and hasattr(model, "blocks")):
        raise InputError(f"Expected a TransformerLens model, but got {type(model).__name__}. Use mf.load(...).")
    if isinstance(model, HookedModel):
        return HookedHuggingFace(model)
    if (inner := getattr(model, "original_model", None)) is not None:
        from mechfourier.models.conversion import bridge_backend  # Its trial runs backends.

        return bridge_backend(model) if hasattr(inner, "config") else NativeBridge(model)
    if hasattr(model, "input_to_embed"):
        return HookedTransformer(model)
    raise InputError(f"{type(model).__name__} is not supported. Load the same model with mf.load(...).")
