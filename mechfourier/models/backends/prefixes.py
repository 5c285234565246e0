"""Keys and values of the starts of a batch's prompts, computed once and shared by every condition."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from mechfourier.data.prefix_tree import as_bias, even_runs, new_tokens, pack, shared_length
from mechfourier.data.tokenizing import pad
from mechfourier.models.versions import cache_argument

Rows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Packing:
    """Tokens as a model takes them, and whose they are.

    Attributes:
        options: The model's other arguments.
        index: Each token's place in its prompt, or -1 for padding.
        owner: Which of the batch's prompts it belongs to, or -1 for padding and for a prefix.
    """

    tokens: Int[Tensor, "batch pos"]
    options: dict[str, Any]
    index: Int[Tensor, "batch pos"]
    owner: Int[Tensor, "batch pos"]


class Store(NamedTuple):
    """Where keys and values outlast their batch: `keep(key, value, size)`, and `recall(key)` for that or None."""

    keep: Callable[[Hashable, Any, int], None]
    recall: Callable[[Hashable], Any]


class Prefixes(ABC):
    """Each prompt's prefix, which a tail of its own continues. Run the `openings` first, in order.

    Args:
        model: The TransformerLens model.
        prefixes: One for each prompt, in dictionary order if they are to be packed well.
        tail_length: About how many tokens follow each.
        budget: The most tokens in a batch.
        reused: Many conditions will follow, so it is padding among the tails that costs most.

    Attributes:
        packs: A start that some prompts share takes room once, however many they are.
    """

    packs: ClassVar[bool]

    @abstractmethod
    def __init__(self, model: Any, prefixes: Rows, tail_length: int, budget: int, *, reused: bool) -> None: ...

    @abstractmethod
    def openings(self, dtype: torch.dtype, device: torch.device, store: Store | None) -> Iterator[Packing]:
        """The passes that compute the keys and values that are not in store. Afterwards those never change."""

    @abstractmethod
    def continued(self, tails: Rows, dtype: torch.dtype) -> Packing:
        """A pass of the tails alone. It may be repeated along the batch any number of times."""

    def together(self, tails: Rows, dtype: torch.dtype) -> Packing:
        """Prefixes and tails in one pass that needs no opening. Only a kind that `packs` has this."""
        raise NotImplementedError


def tree_size(d_model: int, longest: int, budget: int) -> int:
    """How many tokens a tree holds beyond its first prompt's."""
    # Attention is quadratic in a tree's size, but each tree starts from nothing. The root balances the two.
    return min(math.isqrt(d_model * longest), budget)


def _after(kept: Tensor, new: Tensor, axis: int) -> Tensor:
    """`new` appended to as many copies of `kept` as its batch holds."""
    copies = len(new) // len(kept)
    joined = torch.cat([kept.expand(copies, *kept.shape), new.unflatten(0, (copies, -1))], dim=axis + 1)
    return joined.flatten(0, 1)


def _stacked(rows: list[Tensor], padding: int) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=padding)


class _Node(NamedTuple):
    """One token's keys and values of every layer, end to end, and an empty tensor that is like each of those parts."""

    values: Tensor
    like: list[Tensor]


class KeptCache(DynamicCache):
    """The prefixes' keys and values.

    Attributes:
        frozen: It is complete, so a pass's own keys and values are joined to it and not kept.
        is_read_directly: Attention reads it in place, so nothing is joined.
    """

    frozen = is_read_directly = False

    @property
    def trees(self) -> int:
        return len(self.layers[0].keys)

    def begin_with(self, nodes: list[list[_Node]]) -> None:
        """Hold these tokens, as many for each tree."""
        like = nodes[0][0].like
        whole = torch.stack([node.values for own in nodes for node in own]).unflatten(0, (len(nodes), -1))
        split = zip(whole.split([own.shape[1:].numel() for own in like], dim=2), like, strict=True)
        parts = [x.unflatten(2, own.shape[1:]).transpose(1, 2).to(own) for x, own in split]
        for layer, (keys, values) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            self.update(keys, values, layer)

    def last(self, count: int) -> list[list[_Node]]:
        """The last tokens of each tree. Each has its own memory, so that it can be forgotten alone."""
        parts = [x[:, :, -count:].detach().transpose(1, 2) for layer in self.layers for x in (layer.keys, layer.values)]
        like = [x.new_empty(0, *x.shape[2:]) for x in parts]
        whole = torch.cat([x.flatten(2).to(parts[0].device) for x in parts], dim=2)
        return [[_Node(values.clone(), like) for values in tree] for tree in whole]

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.frozen:
            return super().update(keys, values, layer_idx, *args, **kwargs)
        if self.is_read_directly:
            return keys, values
        kept = self.layers[layer_idx]
        return _after(kept.keys, keys, axis=2), _after(kept.values, values, axis=2)


class TreePrefixes(Prefixes):
    """For Hugging Face models: each row of the batch is a prefix tree, and is continued by its prompts' tails."""

    packs = True

    def __init__(self, model: Any, prefixes: Rows, tail_length: int, budget: int, *, reused: bool) -> None:
        size = tree_size(model.cfg.d_model, max(map(len, prefixes)) + tail_length, budget)
        added = [0, *new_tokens(prefixes)[1:]]
        if reused:  # As many prompts in each tree.
            weights = [1] * len(prefixes)
            size = math.ceil(size / (sum(added) / len(added) + tail_length))
        else:  # As many tokens in each tree.
            weights = [count + tail_length for count in added]
        self._trees = [pack([prefixes[row] for row in run]) for run in even_runs(weights, size)]
        self._cache = KeptCache()
        self._tokens = _stacked([tree.tokens for tree in self._trees], 0)
        self._index = _stacked([tree.depths for tree in self._trees], -1)
        self._visible = _block_diagonal(
            [tree.visible for tree in self._trees]
        )  # Its last axis is in the cache's order.

    def openings(self, dtype: torch.dtype, device: torch.device, store: Store | None) -> Iterator[Packing]:
        names = [dict(enumerate(tree.names())) for tree in self._trees] if store else []
        new = self._recall(names, store) if store else torch.arange(self._index.shape[1]).expand_as(self._index)
        if new.numel():
            index, visible = self._index.gather(1, new), self._visible.take_along_dim(new[:, :, None], 1)
            options = _placing(index, visible, dtype) | {cache_argument(): self._cache, "use_cache": True}
            yield Packing(self._tokens.gather(1, new), options, index, torch.full_like(index, -1))
        if store and new.numel():
            for own, places, nodes in zip(names, new.tolist(), self._cache.last(new.shape[1]), strict=True):
                for place, node in zip(places, nodes, strict=True):
                    store.keep(own.get(place), node, len(node.values))
        self._cache.frozen = True

    def _recall(self, names: list[dict[int, bytes]], store: Store) -> Int[Tensor, "tree node"]:
        """Begin the cache with nodes that are in store, and give the others: as many for each tree, in their order."""
        nodes = [{place: store.recall(name) for place, name in own.items()} for own in names]
        is_new = _stacked([torch.tensor([node is None for node in own.values()]) for own in nodes], False)
        order = is_new.argsort(dim=1, stable=True)
        old, new = order.tensor_split([is_new.shape[1] - int(is_new.sum(1).max())], dim=1)
        if old.numel():
            padding = next(node for own in nodes for node in own.values() if node is not None)  # Nothing sees it.
            rows = zip(nodes, old.tolist(), strict=True)
            self._cache.begin_with([[own.get(place, padding) for place in places] for own, places in rows])
        new = new.sort(1).values
        self._visible = self._visible.take_along_dim(torch.cat([old, new], dim=1)[:, None], 2)
        return new

    def continued(self, tails: Rows, dtype: torch.dtype) -> Packing:
        tokens, owner, leaf, index = _stacked(self._tail_steps(tails), -1).unbind(-1)
        sees_prefix = self._visible[torch.arange(len(leaf))[:, None], leaf]
        sees_tail = (owner[:, :, None] == owner[:, None]).tril()
        options = _placing(index, torch.cat([sees_prefix, sees_tail], dim=-1), dtype)
        return Packing(tokens.clamp(min=0), options | {cache_argument(): self._cache, "use_cache": True}, index, owner)

    def together(self, tails: Rows, dtype: torch.dtype) -> Packing:
        rows, masks = [], []
        for tree, steps in zip(self._trees, self._tail_steps(tails), strict=True):
            nobody = torch.full_like(tree.tokens, -1)
            rows.append(torch.cat([torch.stack([tree.tokens, nobody, nobody, tree.depths], dim=1), steps]))
            _, owner, leaf, _ = steps.T
            visible = torch.block_diag(tree.visible, (owner[:, None] == owner).tril())
            visible[len(tree.tokens) :, : len(tree.tokens)] = tree.visible[leaf]
            masks.append(visible)
        tokens, owner, _, index = _stacked(rows, -1).unbind(-1)
        return Packing(tokens.clamp(min=0), _placing(index, _block_diagonal(masks), dtype), index, owner)

    def _tail_steps(self, tails: Rows) -> list[Tensor]:
        """For each tree and each token of its tails: the token, its prompt, the node that it follows, and its index."""
        waiting = enumerate(tails)
        steps = []
        for tree in self._trees:
            paired = zip(tree.paths, waiting, strict=False)
            rows = [
                (token, owner, path[-1], len(path) + place)
                for path, (owner, tail) in paired
                for place, token in enumerate(tail)
            ]
            steps.append(torch.tensor(rows))
        return steps


def _block_diagonal(masks: list[Tensor]) -> Tensor:
    """Square masks of different sizes as one batch, in which padding sees only itself."""
    padded = torch.eye(max(map(len, masks)), dtype=torch.bool).repeat(len(masks), 1, 1)
    for whole, mask in zip(padded, masks, strict=True):
        whole[: len(mask), : len(mask)] = mask
    return padded


def _placing(index: Tensor, visible: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    return {"position_ids": index.clamp(min=0), "attention_mask": as_bias(visible, dtype)}


@dataclass
class _KeptEntry:
    """Stands in for one layer of a HookedTransformer's cache."""

    keys: Tensor
    values: Tensor
    rows: int = 1

    @property
    def past_keys(self) -> Tensor:
        """The model reads only its shape, which must fit the batch."""
        return self.keys[:1].expand(self.rows, -1, -1, -1)

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return _after(self.keys, keys, axis=1), _after(self.values, values, axis=1)


@dataclass
class _KeptEntries:
    """Stands in for a HookedTransformer's cache."""

    entries: list[_KeptEntry]
    mask: Tensor

    def __getitem__(self, layer: int) -> _KeptEntry:
        return self.entries[layer]

    def append_attention_mask(self, mask: Tensor) -> Tensor:
        self.entries[0].rows = len(mask)
        return _after(self.mask.to(mask), mask, axis=1)


class PaddedPrefixes(Prefixes):
    """For a HookedTransformer, which takes no tree-shaped mask: only what every prompt starts with is shared."""

    packs = False

    def __init__(self, model: Any, prefixes: Rows, tail_length: int, budget: int, *, reused: bool) -> None:
        self._config, self._prefixes = model.cfg, tuple(map(tuple, prefixes))
        self._entries: list[_KeptEntry] = []
        self._mask = torch.empty(0)

    def openings(self, dtype: torch.dtype, device: torch.device, store: Store | None) -> Iterator[Packing]:
        if store and (kept := store.recall(self._prefixes)):
            self._entries, self._mask = kept
            return
        caches = import_module("transformer_lens.cache.key_value_cache")
        cache = caches.TransformerLensKeyValueCache.init_cache(self._config, device, 1)
        size, common = len(self._prefixes), shared_length(self._prefixes)
        if common:
            yield _padded([self._prefixes[0][:common]], [0], cache, owned=False)
        cache.previous_attention_mask = cache.previous_attention_mask.expand(size, -1)
        for entry in cache.entries:
            entry.past_keys = entry.past_keys.expand(size, -1, -1, -1)
            entry.past_values = entry.past_values.expand(size, -1, -1, -1)
        if any(len(prefix) > common for prefix in self._prefixes):
            yield _padded([prefix[common:] for prefix in self._prefixes], [common] * size, cache, owned=False)
        self._entries = [_KeptEntry(entry.past_keys, entry.past_values) for entry in cache.entries]
        self._mask = cache.previous_attention_mask
        if store:
            size = sum(2 * entry.keys.numel() for entry in self._entries)
            store.keep(self._prefixes, (self._entries, self._mask), size)

    def continued(self, tails: Rows, dtype: torch.dtype) -> Packing:
        starts = [len(prefix) for prefix in self._prefixes]
        return _padded(tails, starts, _KeptEntries(self._entries, self._mask), owned=True)


def _padded(rows: Rows, starts: list[int], cache: Any, *, owned: bool) -> Packing:
    tokens, mask = pad(rows, 0)
    index = torch.where(mask > 0, torch.tensor(starts)[:, None] + torch.arange(mask.shape[1]), -1)
    owner = torch.where((mask > 0) & owned, torch.arange(len(rows))[:, None], -1)
    return Packing(tokens, {"attention_mask": mask, "past_kv_cache": cache}, index, owner)
