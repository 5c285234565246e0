"""What the dimensions do to the shape of the hidden space."""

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
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.data.counts import Counts
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.batching import Tally
from mechfourier.models.samples import SampleBatch, Samples
from mechfourier.outliers.frequency import count_table, coverage_notes
from mechfourier.outliers.states import read_states, real_positions, stream_points
from mechfourier.outliers.zeroing import checked_dims, random_dims
from mechfourier.plots import charts

_CONTROLS = 10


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
            "without_random": "random dimensions left out",
            "anisotropy": "all dimensions",
            "without_dims": "these dimensions left out",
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


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FrequencyGeometry(Result):
    """By `layer` and `dim`: its mean on `rare` and on `frequent` tokens, and its `share` of the squared `distance`
    between the two groups' mean states. Rows marked `control` are random dimensions."""

    title = "Rare against frequent tokens"

    def summary(self) -> str:
        best = ", ".join(f"{row.dim}: {row.share:.1%} in layer {row.layer}" for row in self.overview().itertuples())
        control = self.table.query("control")["share"].mean()
        return f"Largest share of the groups' squared distance: {best}. Random dimensions average {control:.2%}."

    def overview(self) -> pd.DataFrame:
        """Each dimension in the layer where its share is largest."""
        return self.table.loc[self.table.query("not control").groupby("dim", sort=False)["share"].idxmax()]

    def figure(self) -> Figure:
        table, labels = charts.pool_controls(self.table, ["layer"], "share"), {"share": "share of the squared distance"}
        return charts.chart("line", table, "layer", "share", color="dim", labels=labels, percent=True, title=self.title)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PositionProfile(Result):
    """Each dimension's mean `magnitude` by `layer` and `position`. Rows marked `control` are random dimensions.

    Attributes:
        embeddings: Each dimension's root-mean-square `size` in the position embeddings, that size `over_median`, its
            `rank` among all dimensions, and the position where it is largest. Empty if the model learns none.
    """

    title = "Dimensions by position"

    embeddings: pd.DataFrame

    def summary(self) -> str:
        tops = self.table.loc[self.table.query("not control").groupby("dim", sort=False)["magnitude"].idxmax()]
        largest = ", ".join(
            f"{row.dim} at position {row.position} of layer {row.layer} ({row.magnitude:.3g})"
            for row in tops.itertuples()
        )
        ranks = ", ".join(f"{row.dim} ranks {row.rank}" for row in self.embeddings.itertuples() if not row.control)
        return f"Largest: {largest}. " + (
            f"By size in the position embeddings, {ranks}." if ranks else "The model learns no position embeddings."
        )

    def overview(self) -> pd.DataFrame:
        return self.embeddings

    def figure(self) -> Figure:
        table = charts.pool_controls(self.table, ["layer", "position"], "magnitude")
        return charts.heatmaps(table, "position", "layer", "magnitude", facet="dim", columns=3, title=self.title)


def direction_sums(states: Float[Tensor, "layer token width"]) -> dict[str, Tensor]:
    units = normalize(states.double(), dim=-1)
    return {"count": torch.tensor(states.shape[1]), "units": units.sum(1), "squares": units.square().sum(1)}


def cosine_parts(sums: dict[str, Tensor]) -> Float[Tensor, "layer width"]:
    """What each dimension adds to the mean cosine over all pairs of different tokens."""
    return (sums["units"].square() - sums["squares"]) / (sums["count"] * (sums["count"] - 1))


def _stream(samples: Samples, batch: SampleBatch) -> Float[Tensor, "layer batch pos d_model"]:
    points = list(stream_points(samples.anatomy).values())
    states = read_states(samples, batch, points)
    return torch.stack([states[point] for point in points])


def anisotropy(
    model: Any, data: Any, dims: Indices, *, sample: int | None = None, max_tokens: int | None = None, seed: int = 0
) -> Anisotropy:
    """The mean cosine between tokens by layer, and each dimension's share of it. Options as in `dim_damage`."""
    anatomy = Anatomy(model)
    dims = checked_dims(anatomy, dims)
    samples = Samples(anatomy, data, sample=sample, max_tokens=max_tokens, seed=seed, scored=False)
    left_out = {
        "anisotropy": [],
        "without_dims": dims,
        "without_random": random_dims(anatomy, dims, len(dims), random.Random(seed)),
    }

    def work(batch: SampleBatch) -> Tally:
        states = _stream(samples, batch)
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
        {"layer": list(stream_points(anatomy)), **{name: part.sum(1).numpy() for name, part in parts.items()}}
    )
    table = table.assign(
        share=shares[:, dims].sum(1).numpy(), top_dim=shares.argmax(1).numpy(), top_share=shares.amax(1).numpy()
    )
    return Anisotropy(table=table, shares=shares, provenance=provenance(**samples.facts(), dims=dims))


def frequency_geometry(
    model: Any,
    texts: Any,
    dims: Indices,
    counts: Counts,
    *,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> FrequencyGeometry:
    """How the dimensions set rare tokens apart from frequent ones. Options as in `dim_damage`.

    The frequent tokens make up the commonest third of the counted corpus, and the rare ones its rarest third.
    """
    anatomy = Anatomy(model)
    dims, table = checked_dims(anatomy, dims), count_table(anatomy, counts)
    samples = Samples(anatomy, texts, sample=sample, max_tokens=max_tokens, seed=seed, scored=False)
    ascending = table.sort().values
    rare, frequent = ascending[
        torch.searchsorted(ascending.cumsum(0), table.sum() * torch.tensor([1 / 3, 2 / 3]).double())
    ]

    def work(batch: SampleBatch) -> Tally:
        states, count = _stream(samples, batch), table[batch.tokens] * batch.ordinary
        groups = {"rare": (count > 0) & (count <= rare), "frequent": (count >= frequent) & (count > rare)}
        sums = {name: states[:, kept].double().sum(1) for name, kept in groups.items()}
        return Tally(
            sums | {"sizes": torch.stack([kept.sum() for kept in (*groups.values(), count > 0, batch.ordinary)])}
        )

    sums = samples.total(work, "Rare and frequent tokens").sums
    rare_size, frequent_size, covered, ordinary = sums["sizes"].tolist()
    notes = coverage_notes(covered / ordinary)
    if not (rare_size and frequent_size):
        raise InputError(
            f"The text has {rare_size:.0f} rare and {frequent_size:.0f} frequent tokens. Give more text, with both."
        )
    on_rare, on_frequent = sums["rare"] / rare_size, sums["frequent"] / frequent_size
    gaps = (on_frequent - on_rare).square()
    rows = [
        (
            layer,
            dim,
            dim not in dims,
            *map(float, (on_rare[i, dim], on_frequent[i, dim], gaps[i].sum().sqrt(), gaps[i, dim] / gaps[i].sum())),
        )
        for dim in dims + random_dims(anatomy, dims, _CONTROLS, random.Random(seed))
        for i, layer in enumerate(stream_points(anatomy))
    ]
    return FrequencyGeometry(
        table=pd.DataFrame(rows, columns=["layer", "dim", "control", "rare", "frequent", "distance", "share"]),
        provenance=provenance(
            **samples.facts(), dims=dims, rare_up_to=rare, frequent_from=frequent, coverage=covered / ordinary
        ),
        notes=notes,
    )


def position_profile(
    model: Any,
    data: Any,
    dims: Indices,
    *,
    positions: int = 64,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> PositionProfile:
    """The dimensions' size in the position embeddings, and at each of the first `positions` of the hidden states."""
    anatomy = Anatomy(model)
    dims = checked_dims(anatomy, dims)
    samples = Samples(anatomy, data, sample=sample, max_tokens=max_tokens, seed=seed, scored=False)
    columns = dims + random_dims(anatomy, dims, _CONTROLS, random.Random(seed))

    def work(batch: SampleBatch) -> Tally:
        states = _stream(samples, batch)
        real = real_positions(batch, states[0])
        sizes = torch.where(real[..., None], states[..., columns].abs(), 0).double().sum(1).mT
        fit = (0, positions - real.shape[1])  # Pads a short batch, and cuts a long one.
        return Tally({"sizes": torch.nn.functional.pad(sizes, fit), "count": torch.nn.functional.pad(real.sum(0), fit)})

    sums = samples.total(work, "Positions").sums
    index = pd.MultiIndex.from_product(
        [stream_points(anatomy), columns, range(positions)], names=["layer", "dim", "position"]
    )
    table = index.to_frame(index=False).assign(
        control=lambda t: ~t["dim"].isin(dims), magnitude=(sums["sizes"] / sums["count"]).flatten().numpy()
    )
    embeddings = pd.DataFrame()
    if (learnt := anatomy.position_embeddings()) is not None:
        size = pd.Series(learnt.square().mean(0).sqrt().numpy())
        facts = {
            "size": size,
            "over_median": size / size.median(),
            "rank": size.rank(ascending=False, method="min").astype(int),
        }
        embeddings = pd.DataFrame(
            {
                "dim": size.index,
                "control": ~size.index.isin(dims),
                **facts,
                "largest_at": learnt.abs().argmax(0).numpy(),
            }
        )
        embeddings = embeddings.loc[columns].reset_index(drop=True)
    return PositionProfile(
        table=table.dropna(ignore_index=True),
        embeddings=embeddings,
        provenance=provenance(**samples.facts(), dims=dims),
    )
