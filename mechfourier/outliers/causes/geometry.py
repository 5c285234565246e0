"""Anisotropy: how much of the likeness between all tokens a few dimensions make."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import normalize

from mechfourier.core.edit import Indices
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import p_value
from mechfourier.engine.samples import SampleBatch
from mechfourier.engine.tally import Tally
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.zeroing import checked_dims, drawn_dims
from mechfourier.outliers.findings import judged
from mechfourier.outliers.states import LAYER_OR_EMBEDDING, check_enough_tokens, read_stream, sampled, stream_points
from mechfourier.plots import dimensions

ANISOTROPIC = 0.05
"""A share of a mean cosine smaller than this would be a share of noise."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Anisotropy(Result):
    """By `layer` (-1 is the embedding): the mean cosine between different tokens, and the dimensions' `share` of it.

    `without_dims` and `without_random` leave dimensions out of the cosine; the model itself runs intact.

    Attributes:
        shares: Every dimension's share, by layer.
        draws: The mean `cosine` in each `layer` without each `draw` of random dimensions.
    """

    title = "Anisotropy"
    glossary: ClassVar = {
        **LAYER_OR_EMBEDDING,
        "anisotropy": ("number", "The mean cosine between the states of different tokens."),
        "without_dims": ("number", "That cosine with the chosen dimensions left out."),
        "without_random": ("number", "That cosine with as many random dimensions left out, as a mean over the draws."),
        "without_random_min": ("number", "The least of those draws."),
        "without_random_max": ("number", "The greatest of those draws."),
        "share": ("share", "The chosen dimensions' part of the cosine."),
        "top_dim": ("label", "The dimension that adds most to the cosine."),
        "top_share": ("share", "The top dimension's part of the cosine."),
    }

    shares: Float[Tensor, "layer d_model"]
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def p_value(self) -> float:
        """How often random dimensions lower the cosine as much, with each set taken in the layer where it does most."""
        falls = []
        if not self.draws.empty:
            whole = self.draws["layer"].map(self.table.set_index("layer")["anisotropy"])
            falls = (whole - self.draws["cosine"]).groupby(self.draws["draw"]).max().tolist()
        return p_value((self.table["anisotropy"] - self.table["without_dims"]).max(), falls)

    def summary(self) -> str:
        row = self.table.loc[(self.table["anisotropy"] - self.table["without_dims"]).idxmax()]
        sentences = [
            f"In layer {row.layer:.0f} the mean cosine is {row.anisotropy:.2f}, "
            f"and {row.without_dims:.2f} without {self.provenance['dims']}."
        ]
        if row.anisotropy >= ANISOTROPIC:
            sentences.append(f"They give {row.share:.0%} of it.")
        if pd.notna(row.without_random):
            sentences.append(f"Without random dimensions it is {row.without_random:.2f}.")
        if not self.draws.empty:
            sentences.append(judged({"the fall": self.p_value}, self.draws["draw"].nunique()))
        return " ".join(sentences)

    def figure(self) -> Figure:
        names = {"anisotropy": "all dimensions", "without_dims": "these dimensions left out"}
        real = self.table.rename(columns=names).melt("layer", list(names.values()), "dim", "cosine")
        draws = self.draws
        if draws.empty:
            draws = self.table[["layer"]].assign(draw=0, cosine=self.table["without_random"]).dropna()
        table = pd.concat([real.assign(control=False), draws.rename(columns={"draw": "dim"}).assign(control=True)])
        figure = dimensions.lines_over_draws(table, "cosine", label="mean cosine between tokens", title=self.title)
        return figure.update_layout(legend_title_text="")


def direction_sums(states: Float[Tensor, "layer token width"]) -> dict[str, Tensor]:
    units = normalize(states.double(), dim=-1)
    return {"count": torch.tensor(states.shape[1]), "units": units.sum(1), "squares": units.square().sum(1)}


def cosine_parts(sums: dict[str, Tensor]) -> Float[Tensor, "*set layer width"]:
    """What each dimension adds to the mean cosine over all pairs of different tokens."""
    return (sums["units"].square() - sums["squares"]) / (sums["count"] * (sums["count"] - 1))


def kept_direction_sums(
    states: Float[Tensor, "layer token width"], kept: Bool[Tensor, "set width"]
) -> dict[str, Tensor]:
    """`direction_sums` for each set of kept dimensions, along a new first axis."""
    states, weights = states.double(), kept.double()
    squares = states.square()
    lengths = einsum(squares, weights, "layer token width, set width -> set layer token").sqrt().clamp(min=1e-12)
    over_tokens = "layer token width, set layer token -> set layer width"
    return {
        "count": torch.tensor(states.shape[1]),
        "units": einsum(states, 1 / lengths, over_tokens) * weights[:, None],
        "squares": einsum(squares, 1 / lengths.square(), over_tokens) * weights[:, None],
    }


def anisotropy(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    controls: int = DRAWS,
    skip_massive: bool = False,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> Anisotropy:
    """The mean cosine between tokens by layer, and each dimension's share of it.

    Args:
        model: A TransformerLens model.
        data: Texts, labelled examples, images or audio.
        dims: The dimensions to leave out of the cosine, such as `find_outliers(...).dims`.
        controls: How many random sets of as many dimensions are left out instead.
        skip_massive: Leave out each token that holds a massive value in any layer.
        sample: Use this many pieces of the data, drawn at random. By default, all.
        max_tokens: Texts are split into pieces of at most this length: by default 512, or the model's context.
        seed: Fixes the sample and the random dimensions.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    dims, layers = checked_dims(backend, dims), list(stream_points(backend))
    samples = sampled(backend, data, sample, max_tokens, seed, scored=False, skip_massive=skip_massive)
    left_out = [[], dims, *drawn_dims(backend, dims, len(dims), draws)]
    kept = torch.ones(len(left_out), backend.d_model, dtype=torch.bool)
    for row, group in zip(kept, left_out, strict=True):
        row[group] = False

    sums = samples.total(lambda batch: _tally(batch, kept), "Anisotropy").sums
    check_enough_tokens(samples, float(sums["count"]), "a mean cosine")
    parts = cosine_parts(sums)
    shares, cosines = parts[0] / parts[0].sum(1, keepdim=True), parts.sum(2).numpy()
    drawn = pd.DataFrame(cosines[2:], columns=layers).rename_axis(index="draw", columns="layer")
    columns = {
        "layer": layers,
        "anisotropy": cosines[0],
        "without_dims": cosines[1],
        "without_random": drawn.mean().to_numpy(),
        "share": shares[:, dims].sum(1).numpy(),
        "top_dim": shares.argmax(1).numpy(),
        "top_share": shares.amax(1).numpy(),
        "without_random_min": drawn.min().to_numpy(),
        "without_random_max": drawn.max().to_numpy(),
    }
    return Anisotropy(
        table=pd.DataFrame(columns),
        shares=shares,
        draws=drawn.stack().reset_index(name="cosine"),
        provenance=provenance(**samples.facts(), dims=dims, controls=controls, max_tokens=max_tokens),
    )


def _tally(batch: SampleBatch, kept: Bool[Tensor, "set width"]) -> Tally:
    return Tally(kept_direction_sums(read_stream(batch).stacked(), kept))
