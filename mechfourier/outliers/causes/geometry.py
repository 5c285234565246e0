"""Anisotropy: how much of the likeness between all tokens a few dimensions make."""

from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.result import Result
from mechfourier.core.verdicts import Contest, judged, verdict_sentences
from mechfourier.outliers.causes.tracking import LAYER_OR_EMBEDDING, ReadOptions, Tracking
from mechfourier.outliers.dimensions.zeroing import drawn_dims
from mechfourier.plots import dimensions

ANISOTROPIC = 0.05
"""A share of a mean cosine smaller than this would be a share of noise."""
_DRAWS = 19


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
        "share": ("share", "The chosen dimensions' part of the cosine."),
        "top_dim": ("label", "The dimension that adds most to the cosine."),
        "top_share": ("share", "The top dimension's part of the cosine."),
    }

    shares: Float[Tensor, "layer d_model"]
    draws: pd.DataFrame

    @property
    def p_value(self) -> float:
        """How often random dimensions lower the cosine as much, with each set taken in the layer where it does most."""
        return self._contest().p_value()

    def _contest(self) -> Contest:
        whole = self.table.set_index("layer")["anisotropy"]
        falls = (self.draws["layer"].map(whole) - self.draws["cosine"]).groupby(self.draws["draw"]).max()
        return Contest((self.table["anisotropy"] - self.table["without_dims"]).max(), draws={"dims": falls.tolist()})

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
        verdicts = {str(name): own["verdict"] for name, own in judged({"leaving them out": self._contest()}).items()}
        return " ".join([*sentences, verdict_sentences(verdicts, beats="chance")])

    def figure(self) -> Figure:
        names = {"anisotropy": "all dimensions", "without_dims": "these dimensions left out"}
        real = self.table.rename(columns=names).melt("layer", list(names.values()), "dim", "cosine")
        table = pd.concat([real.assign(random=False), self.draws.rename(columns={"draw": "dim"}).assign(random=True)])
        figure = dimensions.lines_over_draws(table, "cosine", label="mean cosine between tokens", title=self.title)
        return figure.update_layout(legend_title_text="")


def direction_sums(states: Float[Tensor, "token layer width"], kept: Float[Tensor, "set width"]) -> dict[str, Tensor]:
    """The sums of the states' directions and of their squares, in each set of dimensions that `kept` marks with 1."""
    states, kept = states.cpu().double(), kept.cpu().double()
    squares = states.square()
    lengths = einsum(squares, kept, "token layer width, set width -> set token layer").sqrt().clamp(min=1e-12)
    over_tokens = "token layer width, set token layer -> set layer width"
    return {
        "count": torch.tensor(len(states)),
        "units": einsum(states, 1 / lengths, over_tokens) * kept[:, None],
        "squares": einsum(squares, 1 / lengths.square(), over_tokens) * kept[:, None],
    }


def cosine_parts(sums: dict[str, Tensor]) -> Float[Tensor, "set layer width"]:
    """What each dimension adds to the mean cosine over all pairs of different tokens."""
    return (sums["units"].square() - sums["squares"]) / (sums["count"] * (sums["count"] - 1))


def anisotropy(
    model: Any, data: Any, dims: Indices, *, controls: int | None = None, **reading: Unpack[ReadOptions]
) -> Anisotropy:
    """The mean cosine between tokens by layer, and each dimension's share of it.

    Args:
        model: A TransformerLens model.
        data: Texts, labelled examples, images or audio.
        dims: The dimensions to leave out of the cosine, such as `find_outliers(...).dims`.
        controls: How many random sets of as many dimensions are left out instead. By default 19, for one verdict.
        **reading: `skip_massive` leaves out each token that holds a massive value in any layer. `sample`, `max_tokens`
            and `seed` are those of `Study`.
    """
    tracking, controls = Tracking(model, data, dims, 0, **reading), _DRAWS if controls is None else controls
    study, dims, layers = tracking.study, tracking.dims, tracking.layers
    left_out = [[], dims, *drawn_dims(study.parts, dims, len(dims), study.draws(controls))]
    kept = torch.ones(len(left_out), study.parts.d_model)
    for row, group in zip(kept, left_out, strict=True):
        row[group] = 0

    sums = tracking.total(lambda batch: direction_sums(batch.stacked(), kept), "Anisotropy")
    tracking.check_enough(float(sums["count"]), "a mean cosine")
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
    }
    return Anisotropy(
        table=pd.DataFrame(columns),
        shares=shares,
        draws=drawn.stack().reset_index(name="cosine"),
        provenance=tracking.provenance(controls=controls),
    )
