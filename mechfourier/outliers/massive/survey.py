"""One pass over the data that lists every massive value, and measures each layer."""

from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechfourier.engine.massive import MassiveRule, median_sizes, streams
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally


@dataclass(frozen=True)
class Survey:
    """The residual stream of some samples.

    Attributes:
        values: One row for each massive value. Its `row` is the sample's, and its `limit` is what it had to exceed.
        layers: For each layer, its largest value, its median and its kurtosis.
        lowest_limits: For each layer, the lowest limit that a value had to exceed in any sequence.
    """

    values: pd.DataFrame
    layers: pd.DataFrame
    lowest_limits: Float[Tensor, " layer"]

    def first_values(self) -> pd.DataFrame:
        """Each value in the layer where its token first has it."""
        return self.values.sort_values("layer", kind="stable").drop_duplicates(["row", "position", "dim"])

    def sources(self) -> pd.DataFrame:
        """Each `layer` and `dim` where massive values first appear, in how many `pieces`, and above what `limit`."""
        groups = self.first_values().groupby(["layer", "dim"], as_index=False)
        return groups.agg(pieces=("row", "nunique"), limit=("limit", "min"))

    def limits(self) -> pd.DataFrame:
        """The `limit` of every massive `dim`, in each `layer` from the first that has a massive value."""
        layers = self.layers[["layer"]].assign(limit=self.lowest_limits.numpy())[self.values["layer"].min() :]
        return layers.merge(self.values[["dim"]].drop_duplicates(), how="cross")

    def tokens(self, batch: SampleBatch, width: int) -> Bool[Tensor, "batch pos"]:
        """The positions of a batch that hold a massive value in any layer."""
        own = self.values[self.values["row"].isin(batch.rows)]
        chosen = torch.zeros(len(batch.rows), width, dtype=torch.bool)
        chosen[[batch.rows.index(row) for row in own["row"]], own["position"].tolist()] = True
        return chosen


def kurtosis(squares: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch"]:
    """He et al.'s measure, from each dimension's sum or mean of squares. It runs from 1 up to the width."""
    return squares.square().mean(-1) / squares.mean(-1).square()


def unmasked(samples: Samples) -> Samples:
    """The same pieces, to be read as they are."""
    same = samples.take(range(len(samples)))
    same.scored = False
    return same


def survey(samples: Samples, rule: MassiveRule) -> Survey:
    def work(batch: SampleBatch) -> Tally:
        tally, sequences = Tally(), streams(batch)
        massive = [rule.values(stream) for stream in sequences]
        pairs = list(zip(sequences, massive, strict=True))
        tally.items["values"] = [(chosen.nonzero(), stream[chosen]) for stream, chosen in pairs]
        tally.rows["median"] = torch.stack([median_sizes(stream) for stream in sequences])
        tops = [stream.abs().flatten(1).max(1) for stream in sequences]
        tally.rows["largest"] = torch.stack([top.values for top in tops])
        tally.rows["place"] = torch.stack([top.indices for top in tops])
        tally.sums["all"] = torch.stack([_squares(stream) for stream in sequences]).sum(0)
        ordinary = [stream[:, ~chosen.any(2).any(0)] for stream, chosen in pairs]
        tally.sums["ordinary"] = torch.stack([_squares(stream) for stream in ordinary]).sum(0)
        return tally

    total = unmasked(samples).total(work, "Massive activations")
    lowest = rule.limits(total.rows["median"].double().amin(0))
    return Survey(_values_table(samples, total, rule), _layers_table(total, samples.backend.d_model), lowest)


def _squares(stream: Float[Tensor, "layer pos d_model"]) -> Float[Tensor, "layer d_model"]:
    return stream.double().square().sum(1)


def _values_table(samples: Samples, total: Tally, rule: MassiveRule) -> pd.DataFrame:
    places, values = zip(*total.items["values"], strict=True)
    rows = torch.arange(len(samples)).repeat_interleave(torch.tensor([len(own) for own in values]))
    layers, positions, dims = torch.cat(places).T
    value, median = torch.cat(values).double(), total.rows["median"][rows, layers].double()
    columns = {
        "layer": layers,
        "dim": dims,
        "position": positions,
        "value": value,
        "median": median,
        "ratio": value.abs() / median,
        "example": torch.tensor(samples.origin)[rows],
        "row": rows,
        "limit": rule.limits(median),
    }
    table = pd.DataFrame({name: column.numpy() for name, column in columns.items()})
    if samples.pieces:
        ids = [int(samples.pieces[row].ids[place]) for row, place in zip(table["row"], table["position"], strict=True)]
        names = {token: samples.backend.tokenizer.decode([token]) for token in set(ids)}
        table.insert(3, "token", pd.Series([names[token] for token in ids], dtype=str))
    return table.sort_values(["layer", "dim", "row", "position"], ignore_index=True)


def _layers_table(total: Tally, d_model: int) -> pd.DataFrame:
    """Each layer is described by the sequence in which it has its largest value."""
    largest, rows = total.rows["largest"].max(0)
    layers = torch.arange(len(largest))
    place, median = total.rows["place"][rows, layers], total.rows["median"][rows, layers]
    columns = {
        "layer": layers,
        "largest": largest,
        "dim": place % d_model,
        "position": place // d_model,
        "median": median,
        "ratio": largest / median,
        "kurtosis": kurtosis(total.sums["all"]),
        "kurtosis_without": kurtosis(total.sums["ordinary"]),
    }
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()})
