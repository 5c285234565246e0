"""Keys and values of a batch's prompts, all but their last token, computed once and shared."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from mechfourier.core.edit import Edit, Point
from mechfourier.data.prefix_tree import as_bias, pack, shared_length
from mechfourier.data.problems import pad
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.families import shares_prefixes
from mechfourier.models.forward import Pass, read
from mechfourier.models.layout import Layout

_BEYOND = 2**30  # A prompt length that makes no token of a prefix its last.
Rows = Sequence[Sequence[int]]


def can_share(anatomy: Anatomy, length: int) -> bool:
    if anatomy.plain is not None:
        return shares_prefixes(anatomy.plain.config, length)
    config = anatomy.model.cfg
    adaptive = getattr(config, "use_dynamic_ntk_rope", False) or getattr(config, "use_logn_attn", False)
    plain_positions = config.positional_embedding_type in ("standard", "rotary") and not adaptive
    return plain_positions and not config.use_local_attn and config.attention_dir == "causal"


def _fill(anatomy: Anatomy, tokens: Tensor, index: Tensor, edits: Sequence[Edit], **options: Any) -> None:
    """Run a prefix until the last layer has its keys and values."""
    inputs = Pass(tokens, options, Layout(index, torch.full_like(index, _BEYOND)), shortcuts=True)
    read(anatomy, inputs, {Point("attn", anatomy.n_layers - 1): lambda _: None}, edits=edits)


class PackedPrefixes:
    """For Hugging Face models: the prefixes are one prefix tree, and the tails one more row."""

    def __init__(self, anatomy: Anatomy, prefixes: Rows, edits: Sequence[Edit]) -> None:
        self._dtype, self._tree, self._cache = anatomy.dtype, pack(prefixes), DynamicCache()
        tokens, depths = self._tree.tokens[None], self._tree.depths[None]
        mask = as_bias(self._tree.visible, self._dtype)
        _fill(anatomy, tokens, depths, edits, position_ids=depths, attention_mask=mask, **self._caching())

    def _caching(self) -> dict[str, Any]:
        return {"past_key_values": self._cache, "use_cache": True}

    @contextmanager
    def continued(self, tails: Rows) -> Iterator[Pass]:
        paths = self._tree.paths
        owner = torch.tensor([row for row, tail in enumerate(tails) for _ in tail])
        offset = torch.tensor([place for tail in tails for place in range(len(tail))])
        start = torch.tensor([len(path) for path in paths])[owner]
        sees_prefix = self._tree.visible[torch.tensor([path[-1] for path in paths])[owner]]
        sees_tail = (owner[:, None] == owner) & (offset[:, None] >= offset)
        index = (start + offset)[None]
        mask = as_bias(torch.cat([sees_prefix, sees_tail], dim=1), self._dtype)
        kept = [(layer.keys, layer.values) for layer in self._cache.layers]
        try:
            yield Pass(
                torch.tensor([[token for tail in tails for token in tail]]),
                {"position_ids": index, "attention_mask": mask, **self._caching()},
                Layout(index, start[None] + 1),
                torch.ones_like(index, dtype=torch.bool),
                shortcuts=True,
            )
        finally:
            for layer, (keys, values) in zip(self._cache.layers, kept, strict=True):
                layer.keys, layer.values = keys, values


class PaddedPrefixes:
    """For a HookedTransformer, which takes no 4D mask: only what every prompt starts with is shared."""

    def __init__(self, anatomy: Anatomy, prefixes: Rows, edits: Sequence[Edit]) -> None:
        caches = import_module("transformer_lens.cache.key_value_cache")
        cache = caches.TransformerLensKeyValueCache.init_cache(anatomy.model.cfg, anatomy.device, 1)
        common = prefixes[0][: shared_length(prefixes)]
        if common:
            tokens, mask = pad([common], 0)
            _fill(anatomy, tokens, torch.arange(len(common))[None], edits, attention_mask=mask, past_kv_cache=cache)
        size = len(prefixes)
        cache.previous_attention_mask = cache.previous_attention_mask.expand(size, -1)
        for entry in cache.entries:
            entry.past_keys = entry.past_keys.expand(size, -1, -1, -1)
            entry.past_values = entry.past_values.expand(size, -1, -1, -1)
        if any(len(prefix) > len(common) for prefix in prefixes):
            tokens, mask = pad([prefix[len(common) :] for prefix in prefixes], 0)
            index = torch.where(mask > 0, len(common) + torch.arange(mask.shape[1]), -1)
            _fill(anatomy, tokens, index, edits, attention_mask=mask, past_kv_cache=cache)
        cache.freeze()
        self._cache, self._start = cache, torch.tensor([[len(prefix)] for prefix in prefixes])

    @contextmanager
    def continued(self, tails: Rows) -> Iterator[Pass]:
        tokens, mask = pad(tails, 0)
        layout = Layout(torch.where(mask > 0, self._start + torch.arange(mask.shape[1]), -1), self._start + 1)
        yield Pass(tokens, {"attention_mask": mask, "past_kv_cache": self._cache}, layout, mask > 0, shortcuts=True)
