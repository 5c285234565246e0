"""Keys and values of a batch's prompts, all but their last token, computed once and shared."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from mechfourier.core.edit import Edit, Point
from mechfourier.data.prefix_tree import as_bias, even_runs, new_tokens, pack, shared_length
from mechfourier.data.tokenizing import pad
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.batching import token_budget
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


def tree_size(anatomy: Anatomy, prompts: Rows) -> int:
    """How many tokens a tree holds beyond its first prompt's."""
    # Attention is quadratic in a tree's size, but each tree starts from nothing. The root balances the two.
    return min(math.isqrt(anatomy.d_model * max(map(len, prompts))), token_budget(anatomy))


def _fill(anatomy: Anatomy, tokens: Tensor, index: Tensor, edits: Sequence[Edit], **options: Any) -> None:
    """Run a prefix until the last layer has its keys and values."""
    inputs = Pass(tokens, options, Layout(index, torch.full_like(index, _BEYOND)), shortcuts=True)
    read(anatomy, inputs, {Point("attn", anatomy.n_layers - 1): lambda _: None}, edits=edits)


class PackedPrefixes:
    """For Hugging Face models: each row of the batch is a prefix tree, and is continued by its prompts' tails."""

    def __init__(self, anatomy: Anatomy, prefixes: Rows, edits: Sequence[Edit]) -> None:
        size = tree_size(anatomy, prefixes)
        self._trees = [pack([prefixes[row] for row in run]) for run in even_runs([1, *new_tokens(prefixes)[1:]], size)]
        self._dtype, self._cache = anatomy.dtype, DynamicCache()
        tokens = _stacked([tree.tokens for tree in self._trees], 0)
        index = _stacked([tree.depths for tree in self._trees], -1)
        self._visible = torch.eye(index.shape[1], dtype=torch.bool).repeat(len(index), 1, 1)  # Padding sees itself.
        for visible, tree in zip(self._visible, self._trees, strict=True):
            visible[: len(tree.tokens), : len(tree.tokens)] = tree.visible
        _fill(anatomy, tokens, index, edits, **self._options(index, self._visible))

    def _options(self, index: Tensor, visible: Tensor) -> dict[str, Any]:
        placing = {"position_ids": index.clamp(min=0), "attention_mask": as_bias(visible, self._dtype)}
        return {**placing, "past_key_values": self._cache, "use_cache": True}

    @contextmanager
    def continued(self, tails: Rows) -> Iterator[Pass]:
        waiting = iter(tails)
        steps = [
            [
                (token, prompt, path[-1], len(path), len(path) + place)
                for prompt, path in enumerate(tree.paths)
                for place, token in enumerate(next(waiting))
            ]
            for tree in self._trees
        ]
        tokens, owner, leaf, start, index = _stacked([torch.tensor(row) for row in steps], -1).unbind(-1)
        sees_prefix = self._visible[torch.arange(len(leaf))[:, None], leaf]
        sees_tail = (owner[:, :, None] == owner[:, None]).tril()
        options = self._options(index, torch.cat([sees_prefix, sees_tail], dim=-1))
        kept = [(layer.keys, layer.values) for layer in self._cache.layers]
        try:
            yield Pass(tokens.clamp(min=0), options, Layout(index, start + 1), index >= 0, shortcuts=True)
        finally:
            for layer, (keys, values) in zip(self._cache.layers, kept, strict=True):
                layer.keys, layer.values = keys, values


def _stacked(rows: list[Tensor], padding: int) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=padding)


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
