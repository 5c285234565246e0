"""Outliers and the vertical bars in attention: the tokens that every other token attends to."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices, Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import backend_of
from mechfourier.models.forward import read
from mechfourier.models.record import evaluating
from mechfourier.outliers.dimensions.zeroing import RANDOM_DIMS, checked_dims, random_dims, removal, removal_points
from mechfourier.outliers.states import ordinary_positions, read_states, real_positions
from mechfourier.plots import charts

_CONDITIONS = ("intact", "without", "random")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttentionMaps(Result):
    """One layer's heads, "intact", "without" the dimensions, and without as many "random" ones.

    `strongest_bar` is the most attention that one token receives on average, and `on_special` what special tokens do.
    """

    title = "Attention with and without the dimensions"

    patterns: Float[Tensor, "condition head query key"]
    tokens: list[str]

    def summary(self) -> str:
        intact, without, control = self.overview()["strongest_bar"]
        return (
            f"In layer {self.provenance['layer']}, a head's most attended token gets {intact:.0%} of the attention; "
            f"{without:.0%} without {self.provenance['dims']}, and {control:.0%} without random dimensions."
        )

    def overview(self) -> pd.DataFrame:
        """The mean over heads."""
        return self.table.drop(columns="head").groupby("condition", sort=False, as_index=False).mean()

    def figure(self) -> Figure:
        title = f"Layer {self.provenance['layer']} with and without dimensions {self.provenance['dims']}"
        return charts.attention_maps(self.patterns[:2].numpy(), self.tokens, list(_CONDITIONS[:2]), title=title)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttentionCorrelation(Result):
    """`pearson` correlation of a dimension's magnitude after a block with the attention that a token receives in it.

    Rows are by `layer`, `head`, `dim`, and with or without `special_tokens`. Those marked `control` are random.

    Attributes:
        by_layer: The same for the attention averaged over a layer's heads.
    """

    title = "Correlation with attention received"

    by_layer: pd.DataFrame

    def summary(self) -> str:
        best = ", ".join(f"{row.dim}: {row.pearson:+.2f} in layer {row.layer}" for row in self.overview().itertuples())
        controls = self.by_layer.query("control and special_tokens")["pearson"]
        against = f" Random dimensions average r = {controls.mean():+.2f}." if len(controls) else ""
        return f"Strongest r, over all heads and with special tokens: {best}.{against}"

    def overview(self) -> pd.DataFrame:
        """Each dimension in the layer where its correlation is strongest."""
        rows = self.by_layer.query("not control and special_tokens")
        return rows.loc[rows["pearson"].abs().fillna(0).groupby(rows["dim"], sort=False).idxmax()]

    def figure(self) -> Figure:
        table = self.table.assign(panel=np.where(self.table["control"], "random", self.table["dim"].astype(str)))
        table["tokens"] = np.where(table["special_tokens"], "with special ones", "without special ones")
        table = table.groupby(["tokens", "panel", "layer", "head"], sort=False, as_index=False)["pearson"].mean()
        return charts.heatmaps(
            table, "head", "layer", "pearson", facet="panel", slider="tokens", columns=3, signed=True, title=self.title
        )


def received(
    pattern: Float[Tensor, "batch head pos pos"], real: Bool[Tensor, "batch pos"], causal: bool
) -> Float[Tensor, "batch pos head"]:
    """The mean attention that each token gets from the real tokens that can see it."""
    real = real.to(pattern.device)
    watchers = real.flip(1).cumsum(1).flip(1) if causal else real.sum(1, keepdim=True)
    total = torch.where(real[:, None, :, None], pattern.float(), 0).sum(2)
    return (total / watchers.clamp(min=1)[:, None]).transpose(1, 2).cpu()


def attention_maps(
    model: Any, example: Any, dims: Indices, *, layer: int | None = None, seed: int = 0
) -> AttentionMaps:
    """Every head of one layer on one text, image or clip. The default layer is five sixths of the way up."""
    backend = backend_of(model)
    dims, points = checked_dims(backend, dims), removal_points(backend)
    (point,) = backend.points(["pattern"], max(0, round(backend.n_layers * 5 / 6) - 1) if layer is None else layer)
    samples = Samples(backend, example if hasattr(example, "take") else [example], scored=False)
    if len(samples) != 1:
        raise InputError(f"This shows one short example, but the data makes {len(samples)} pieces.")
    batch, others = samples.batch([0]), random_dims(backend, dims, len(dims), random.Random(seed))
    with evaluating(backend):
        conditions = [[], removal(backend, dims, points), removal(backend, others, points)]
        patterns = torch.cat([read_states(samples, batch, [point], edits)[point] for edits in conditions]).float()
    special = ~ordinary_positions(samples, batch, patterns[0, :1])[0]
    columns = patterns.mean(2)
    table = pd.DataFrame({"condition": _CONDITIONS}).merge(
        pd.DataFrame({"head": range(patterns.shape[1])}), how="cross"
    )
    table = table.assign(
        strongest_bar=columns.amax(-1).flatten().numpy(), on_special=columns[..., special].sum(-1).flatten().numpy()
    )
    tokens = (
        [""] * len(special)
        if batch.tokens is None
        else [backend.tokenizer.decode([token]) for token in batch.tokens[0].tolist()]
    )
    return AttentionMaps(
        table=table,
        patterns=patterns,
        tokens=tokens,
        provenance=provenance(**samples.facts(), dims=dims, layer=point.layer),
    )


def attention_correlation(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    controls: int = RANDOM_DIMS,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> AttentionCorrelation:
    """Correlate `abs(hidden[dim])` with the attention received, by layer and head. Options as in `dim_damage`."""
    check_count("controls", controls, 0)
    backend = backend_of(model)
    dims = checked_dims(backend, dims)
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed, scored=False)
    columns = dims + random_dims(backend, dims, controls, random.Random(seed))

    def work(batch: SampleBatch) -> Tally:
        seen: dict[Point, Tensor] = {}

        def see(point: Point, x: Tensor) -> None:
            if point.site == "pattern":  # Reduced at once, since a pattern grows with the square of the length.
                by_head = received(x, real_positions(batch, x[:, 0]), backend.head == "causal")
                seen[point] = torch.cat([by_head, by_head.mean(-1, keepdim=True)], dim=-1).double()
            else:
                seen[point] = x[..., columns].abs().cpu().double()

        read(backend, batch.inputs, {p: lambda x, p=p: see(p, x) for p in backend.points(["pattern", "resid"])})
        x, y = (torch.stack([seen[point] for point in backend.points([site])]) for site in ("pattern", "resid"))
        subsets = ordinary_positions(samples, batch, y[0]), real_positions(batch, y[0])
        return Tally(
            {
                (special, name): value
                for special, kept in enumerate(subsets)
                for name, value in _moments(x[:, kept], y[:, kept]).items()
            }
        )

    sums = samples.total(work, "Attention correlation").sums
    r = torch.stack(
        [_correlation(*(sums[special, name] for name in ("n", "x", "y", "xx", "yy", "xy"))) for special in (0, 1)]
    )
    index = pd.MultiIndex.from_product(
        [[False, True], backend.layers(), range(r.shape[2]), columns], names=["special_tokens", "layer", "head", "dim"]
    )
    table = index.to_frame(index=False).assign(control=lambda t: ~t["dim"].isin(dims), pearson=r.flatten().numpy())
    is_mean = table["head"] == r.shape[2] - 1
    return AttentionCorrelation(
        table=table[~is_mean].reset_index(drop=True),
        by_layer=table[is_mean].drop(columns="head").reset_index(drop=True),
        provenance=provenance(**samples.facts(), dims=dims),
    )


def _moments(x: Float[Tensor, "layer token head"], y: Float[Tensor, "layer token dim"]) -> dict[str, Tensor]:
    sums = {
        "x": x.sum(1)[..., None],
        "xx": x.square().sum(1)[..., None],
        "y": y.sum(1)[:, None],
        "yy": y.square().sum(1)[:, None],
    }
    return sums | {
        "n": torch.tensor(x.shape[1]),
        "xy": einsum(x, y, "layer token head, layer token dim -> layer head dim"),
    }


def _correlation(n: Tensor, x: Tensor, y: Tensor, xx: Tensor, yy: Tensor, xy: Tensor) -> Tensor:
    return (n * xy - x * y) / ((n * xx - x.square()) * (n * yy - y.square())).sqrt()
