"""The tokens that statistics of hidden states are taken over. `counted_tokens` alone decides which they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError
from mechfourier.core.reading import Glossary
from mechfourier.engine.massive import massive_tokens
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.models.backends import Backend
from mechfourier.models.layout import Layout

EMBEDDING_LAYER = -1
"""What tables call the state before the first block."""
LAYER_OR_EMBEDDING: Glossary = {"layer": ("label", "The layer, counting from 0. Layer -1 is the embedding.")}
FEWEST_TOKENS = 10


@dataclass(frozen=True)
class Tokens:
    """Some tokens of a batch, one to a row, on the CPU. An image's patches and a clip's frames count as tokens.

    Attributes:
        states: What was read for them at each point, in at least fp32.
        owners: The row of the batch that each belongs to.
        positions: Each one's place in that row.
        ordinary: False for a special token, and for an image's class token.
        ids: For text, the token ids before any masking. Otherwise, zeros.
    """

    states: dict[Point, Tensor]
    owners: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    ordinary: Bool[Tensor, " token"]
    ids: Int[Tensor, " token"]

    def __len__(self) -> int:
        return len(self.owners)

    def stacked(self) -> Float[Tensor, "point token width"]:
        return torch.stack(list(self.states.values()))

    def where(self, kept: Bool[Tensor, " token"]) -> "Tokens":
        states = {point: x[kept] for point, x in self.states.items()}
        return Tokens(states, self.owners[kept], self.positions[kept], self.ordinary[kept], self.ids[kept])


def counted_tokens(batch: SampleBatch, layout: Layout, states: Mapping[Point, Tensor]) -> Tokens:
    """The tokens that enter a statistic: all but padding, and massive tokens if the data skips those.

    `states` have one row for each of the layout's vectors. To tell the massive tokens, they must hold every "resid".
    """
    real = layout.select("all")
    owners, positions = real.nonzero()[:, 0], layout.index[real]
    if batch.backend.modality == "text":
        ordinary, ids = batch.ordinary[real], batch.tokens[real]
    elif batch.backend.modality == "image":
        ordinary, ids = positions > 0, torch.zeros_like(positions)
    else:
        ordinary, ids = torch.ones_like(positions, dtype=torch.bool), torch.zeros_like(positions)
    tokens = Tokens({point: x.cpu() for point, x in states.items()}, owners, positions, ordinary, ids)
    if not batch.skips_massive:
        return tokens
    stream = torch.stack([tokens.states[point] for point in batch.backend.points(["resid"])])
    return tokens.where(~torch.cat([massive_tokens(own) for own in stream.split(real.sum(1).tolist(), dim=1)]))


def read_tokens(batch: SampleBatch, points: Sequence[Point]) -> Tokens:
    """Run a batch, and read its counted tokens at these points."""
    reading = batch.run(points=points, logits=False)
    assert reading.layout is not None
    return counted_tokens(batch, reading.layout, {point: reading.states[point] for point in points})


def stream_points(backend: Backend) -> dict[int, Point]:
    """The hidden state after the embedding and after each block, by layer."""
    return {EMBEDDING_LAYER: Point("embed")} | {layer: Point("resid", layer) for layer in backend.layers()}


def read_stream(batch: SampleBatch) -> Tokens:
    """The counted tokens at all the `stream_points`."""
    return read_tokens(batch, list(stream_points(batch.backend).values()))


def sampled(
    backend: Backend,
    data: Any,
    sample: int | None,
    max_tokens: int | None,
    seed: int,
    *,
    scored: bool = True,
    skip_massive: bool = False,
) -> Samples:
    """The data of one analysis, from the options that they all share."""
    if max_tokens is not None and backend.modality != "text":
        raise InputError(f"max_tokens= is for text, but {backend.name} takes {backend.modality}. Leave it out.")
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed, scored=scored)
    samples.skips_massive = skip_massive
    return samples


def check_enough_tokens(samples: Samples, count: float, purpose: str, kind: str = "tokens") -> None:
    if count >= FEWEST_TOKENS:
        return
    remedy = "Sixteen short paragraphs are enough."
    if samples.skips_massive:
        remedy = "skip_massive=True leaves out every token that holds a massive value. Give more data, or leave it off."
    raise InputError(
        f"There is too little data: {purpose} needs at least {FEWEST_TOKENS} {kind}, and this gives {count:.0f}. "
        f"{remedy}"
    )


def count_predictions(samples: Samples, enough: int) -> int:
    """How many tokens of the texts are scored. The count stops once there are `enough`."""
    count = 0
    for row in range(len(samples)):
        count += len(samples.batch([row]).targets)
        if count >= enough:
            break
    return count
