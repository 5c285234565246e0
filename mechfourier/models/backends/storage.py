"""What a runtime stores beside the blocks' matrices: the embeddings, the head, and the keys and values."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.models.backends.base import Backend
from mechfourier.models.backends.linear import LinearLayer, Lookup
from mechfourier.models.backends.linear_modules import paths_of, walk
from mechfourier.models.backends.linear_parameters import outer_names
from mechfourier.models.backends.parts import unwrapped
from mechfourier.models.backends.torch_internals import around_call

Store = Callable[[str, Tensor], Tensor]
"""From "keys" or "values" and those vectors `[batch, pos, head, d_head]` to what is stored in their place."""
_CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")


def outer_layers(backend: Backend) -> dict[str, LinearLayer]:
    """The "embeddings" of the tokens and the "head" over them, where the model has these."""
    if backend.modality != "text":
        return {}
    inner, layers = getattr(backend.model, "original_model", None), {}
    if inner is None:
        (name, head_name), lookup = outer_names(backend.model), Lookup(backend.model.embed, "W_E")
    else:
        module = unwrapped(inner.get_input_embeddings() if hasattr(inner, "config") else backend.model.embed)
        name, head_name, lookup = paths_of(inner)[module], None, Lookup(module)
    layers["embeddings"] = LinearLayer(name, -1, (lookup,))
    for name, product in backend.linear_inputs().items():
        if product.unembeds:
            layers["head"] = LinearLayer(head_name or name, backend.n_layers, (product,), (name,))
    return layers


def caching_modules(backend: Backend, layer: int) -> list[Any]:
    """A block's attention, unless it has none or borrows another block's keys and values."""
    return [
        wrapper
        for _, wrapper, module in walk(backend.blocks[layer], "")
        if type(module).__name__.endswith("Attention")
        and not any(type(unwrapped(child)).__name__.endswith("Attention") for child in module.children())
        and not getattr(module, "is_kv_shared_layer", False)
    ]


def through_cache(backend: Backend, attention: Any, store: Store) -> AbstractContextManager[Any]:
    """Pass keys, after any rotary turn, and values through `store`, whether or not the call keeps a cache."""

    def with_stand_in(call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if (name := next((name for name in _CACHE_ARGUMENTS if name in kwargs), None)) is None:
            raise InputError(f"The attention of {backend.name} is given no key-value cache, so none can be rounded.")
        return call(*args, **kwargs | {name: _Cache(kwargs[name], store)})

    def stored(kind: str, call: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        return store(kind, call(*args, **kwargs))

    if hasattr(backend.model, "original_model"):
        return around_call(attention, with_stand_in)
    stack = ExitStack()
    for kind, point in (("keys", getattr(attention, "hook_rot_k", attention.hook_k)), ("values", attention.hook_v)):
        stack.enter_context(around_call(point, partial(stored, kind)))
    return stack


class _Cache:
    """Stands in front of a Hugging Face cache, or of none."""

    def __init__(self, cache: Any, store: Store) -> None:
        self._cache, self._store = cache, store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys = self._store("keys", keys.transpose(1, 2)).transpose(1, 2)
        values = self._store("values", values.transpose(1, 2)).transpose(1, 2)
        return (keys, values) if self._cache is None else self._cache.update(keys, values, *args, **kwargs)
