"""Token sequences packed into one row, so that a shared prefix is computed once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise, takewhile

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from xxhash import xxh3_128_digest


@dataclass(frozen=True)
class PrefixTree:
    """A trie whose nodes are laid out as the positions of one sequence.

    Attributes:
        tokens: Each node's token.
        parents: The node before each, or -1.
        depths: Each node's position in its own sequences.
        visible: `visible[i, j]` says that node j is i or one of its ancestors.
        paths: For each sequence, its nodes in order.
    """

    tokens: Int[Tensor, " node"]
    parents: list[int]
    depths: Int[Tensor, " node"]
    visible: Bool[Tensor, "node node"]
    paths: list[list[int]]

    def names(self) -> list[bytes]:
        """For each node a digest of the tokens up to it, which is the same in any tree."""
        names = {-1: b""}
        for node, (parent, token) in enumerate(zip(self.parents, self.tokens.tolist(), strict=True)):
            names[node] = xxh3_128_digest(names[parent] + token.to_bytes(8))
        return list(names.values())[1:]


def as_bias(visible: Bool[Tensor, "batch query key"], dtype: torch.dtype) -> Float[Tensor, "batch 1 query key"]:
    """The additive 4D mask that Hugging Face models take."""
    return torch.zeros(visible.shape, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


def shared_length(rows: Sequence[Sequence[Hashable]]) -> int:
    """How many tokens all the rows start with."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))


def new_tokens(rows: Sequence[Sequence[int]]) -> list[int]:
    """How many tokens each row adds to the one before it. In dictionary order they sum to a tree."""
    return [len(row) - shared_length([before, row]) for before, row in pairwise([(), *rows])]


def even_runs(weights: Sequence[int], size: int) -> list[list[int]]:
    """The indices of `weights` as runs of about equal weight, as few as keep that near or under `size`."""
    ends = list(accumulate(weights))
    count = -(-ends[-1] // size)
    return [list(run) for _, run in groupby(range(len(ends)), lambda index: (ends[index] - 1) * count // ends[-1])]


def pack(rows: Sequence[Sequence[int]]) -> PrefixTree:
    nodes: dict[tuple[int, int], int] = {}
    depths: list[int] = []
    paths = []
    for row in rows:
        path, parent = [], -1
        for depth, token in enumerate(row):
            parent = nodes.setdefault((parent, token), len(nodes))
            if parent == len(depths):
                depths.append(depth)
            path.append(parent)
        paths.append(path)
    visible = torch.eye(len(nodes), dtype=torch.bool)
    ancestry = visible.numpy()
    for (parent, _), node in nodes.items():
        if parent >= 0:
            ancestry[node] |= ancestry[parent]
    tokens, parents = [token for _, token in nodes], [parent for parent, _ in nodes]
    return PrefixTree(torch.tensor(tokens), parents, torch.tensor(depths), visible, paths)
