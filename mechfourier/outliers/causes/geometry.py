"""Anisotropy: how much of the likeness between all tokens a few dimensions make."""

import random
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import normalize

from mechfourier.core.edit import Indices
from mechfourier.core.result import Result, provenance
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.zeroing import checked_dims, random_dims
from mechfourier.outliers.states import read_stream, real_positions, stream_points
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Anisotropy(Result):
    """By `layer` (-1 is the embedding): the mean cosine between different tokens, and the dimensions' `share` of it.

    `without_dims` and `without_random` leave dimensions out of the cosine; the model itself runs intact.

    Attributes:
        shares: Every dimension's share, by layer.
    """

    title = "Anisotropy"

    shares: Float[Tensor, "layer d_model"]

    def summary(self) -> str:
        row = self.table.loc[(self.table["anisotropy"] * self.table["share"]).idxmax()]
        return (
            f"In layer {row.layer:.0f} the mean cosine is {row.anisotropy:.2f}, and {self.provenance['dims']} give "
            f"{row.share:.0%} of it. Without them: {row.without_dims:.2f}; without random: {row.without_random:.2f}."
        )

    def figure(self) -> Figure:
        names = {
            "anisotropy": "all dimensions",
            "without_dims": "these dimensions left out",
            "without_random": "random dimensions left out",
        }
        table = charts.series(self.table, names, "cosine")
        return charts.chart(
            "line",
            table,
            "layer",
            "cosine",
            color="series",
            labels={"cosine": "mean cosine between tokens"},
            title=self.title,
        )


def direction_sums(states: Float[Tensor, "layer token width"]) -> dict[str, Tensor]:
    units = normalize(states.double(), dim=-1)
    return {"count": torch.tensor(states.shape[1]), "units": units.sum(1), "squares": units.square().sum(1)}


def cosine_parts(sums: dict[str, Tensor]) -> Float[Tensor, "layer width"]:
    """What each dimension adds to the mean cosine over all pairs of different tokens."""
    return (sums["units"].square() - sums["squares"]) / (sums["count"] * (sums["count"] - 1))


def anisotropy(
    model: Any, data: Any, dims: Indices, *, sample: int | None = None, max_tokens: int | None = None, seed: int = 0
) -> Anisotropy:
    """The mean cosine between tokens by layer, and each dimension's share of it. Options as in `dim_damage`."""
    backend = backend_of(model)
    dims = checked_dims(backend, dims)
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed, scored=False)
    left_out = {
        "anisotropy": [],
        "without_dims": dims,
        "without_random": random_dims(backend, dims, len(dims), random.Random(seed)),
    }

    def work(batch: SampleBatch) -> Tally:
        states = read_stream(samples, batch)
        states = states[:, real_positions(batch, states[0])]
        parts = {
            name: direction_sums(states.index_fill(-1, torch.tensor(out, dtype=torch.long), 0))
            for name, out in left_out.items()
        }
        return Tally({(name, key): value for name, sums in parts.items() for key, value in sums.items()})

    sums = samples.total(work, "Anisotropy").sums
    parts = {name: cosine_parts({key: value for (own, key), value in sums.items() if own == name}) for name in left_out}
    shares = parts["anisotropy"] / parts["anisotropy"].sum(1, keepdim=True)
    table = pd.DataFrame(
        {"layer": list(stream_points(backend)), **{name: part.sum(1).numpy() for name, part in parts.items()}}
    )
    table = table.assign(
        share=shares[:, dims].sum(1).numpy(), top_dim=shares.argmax(1).numpy(), top_share=shares.amax(1).numpy()
    )
    return Anisotropy(table=table, shares=shares, provenance=provenance(**samples.facts(), dims=dims))
