"""What a function that is totalled over a study sees of one batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechfourier.core.edit import OUTSIDE_BLOCKS, Point
from mechfourier.core.errors import InputError
from mechfourier.engine.states import NotReadError


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Mapping[Any, Tensor]):
    """One batch's activations by site and layer: `batch["resid", 9]`, or `batch["embed"]` outside the blocks.

    Each has one row for each vector that was read, example after example, and never one for padding. It is on the
    model's device, in at least fp32. The sites "head", "query", "key" and "value" are `[vector, head, d_head]`.
    "pattern" is `[vector, head, key]`: where that vector attends, among the positions of its own example.

    Attributes:
        rows: The study's rows that are in this batch. They come in no fixed order.
        examples: For each of those, its place in the data that you gave.
        owners: For each vector, which of this batch's rows it belongs to, counting from 0.
        positions: For each vector, its place among that row's real tokens.
        condition: Its name in `under=`, or None.
    """

    rows: list[int]
    examples: Int[Tensor, " row"]
    owners: Int[Tensor, " vector"]
    positions: Int[Tensor, " vector"]
    condition: Any = None
    _states: dict[Point, Tensor] = field(default_factory=dict)
    _gradients: dict[Point, Tensor] = field(default_factory=dict)
    _logits: Tensor | None = None
    _targets: Tensor | None = None
    _tokens: Sequence[Any] | None = None
    _special: Tensor | None = None

    def __getitem__(self, key: Any) -> Tensor:
        if (point := _point(key)) not in self._states:
            raise NotReadError(f"{key!r} was not read. Name it in sites= and layers=, and ask as in batch['resid', 0].")
        return self._states[point]

    def __iter__(self) -> Iterator[Point]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)

    def __repr__(self) -> str:
        return f"Batch({len(self.rows)} rows, {len(self.owners)} vectors, sites {sorted({p.site for p in self})})"

    def stacked(self, site: str | None = None) -> Float[Tensor, "vector point *width"]:
        """Everything that was read as one tensor `[vector, point, ...]`, in the order of the sites and then the layers.

        Args:
            site: Take only this site's layers.
        """
        states = [x for point, x in self._states.items() if site in (None, point.site)]
        return torch.stack([x.to(states[-1].device) for x in states], dim=1)

    def gradient(self, site: str, layer: int | None = None) -> Tensor:
        """The gradient of `gradient_of=` at an activation, in that activation's shape.

        Args:
            site: One of the sites that were read.
            layer: Its layer, if it is in a block.
        """
        if (point := _point((site, layer))) not in self._gradients:
            raise InputError(
                f"No gradient was taken at {site!r}, layer {layer}. Give gradient_of=, and read that site."
            )
        return self._gradients[point]

    @property
    def logits(self) -> Tensor:
        """With `logits=True`, the output for each problem's first answer token, scored token or labelled example."""
        return _computed(self._logits)

    @property
    def targets(self) -> Tensor:
        """With `logits=True` or a gradient, the right token or class for each thing that is scored."""
        return _computed(self._targets)

    @cached_property
    def token_ids(self) -> Int[Tensor, " vector"]:
        """Each vector's token, before any masking. For images and audio, zeros."""
        if self._tokens is None:
            return torch.zeros_like(self.positions)
        rows = [torch.as_tensor(self._tokens[row], dtype=torch.long) for row in self.rows]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)[self.owners, self.positions]

    @cached_property
    def ordinary(self) -> Bool[Tensor, " vector"]:
        """False for a special token, and for an image's class token."""
        if self._special is None:
            return torch.ones_like(self.positions, dtype=torch.bool)
        return ~torch.isin(self.positions if self._tokens is None else self.token_ids, self._special)

    def by_row(self, values: Tensor) -> list[Tensor]:
        """Values with one row for each vector, split into those of each of the batch's rows.

        Args:
            values: Such as `batch["resid", 0]`.
        """
        return list(values.split(self.owners.bincount(minlength=len(self.rows)).tolist()))

    def where(self, kept: Bool[Tensor, " vector"]) -> "Batch":
        """The batch with only some of its vectors.

        Args:
            kept: True for each vector to keep.
        """

        def some(values: dict[Point, Tensor]) -> dict[Point, Tensor]:
            return {point: x[kept.to(x.device)] for point, x in values.items()}

        places: dict[str, Any] = {"owners": self.owners[kept.cpu()], "positions": self.positions[kept.cpu()]}
        return replace(self, _states=some(self._states), _gradients=some(self._gradients), **places)


def _computed(values: Tensor | None) -> Tensor:
    if values is None:
        raise InputError("The logits were not computed, since the unembedding is costly. Give logits=True.")
    return values


def _point(key: Any) -> Point:
    site, layer = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
    return Point(site, None if site in OUTSIDE_BLOCKS else layer)
