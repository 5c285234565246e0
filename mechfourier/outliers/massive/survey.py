"""One pass over the data that lists every massive value, and measures each layer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.massive import MassiveRule, median_sizes
from mechfourier.core.tables import table_of
from mechfourier.data import Problems, Task
from mechfourier.study import Batch, Study, Tally

MAX_TOKENS = 64


@dataclass(frozen=True)
class Survey:
    """The residual stream of a study.

    Attributes:
        values: One row for each massive value. Its `piece` is the study's row.
        layers: For each layer, its largest value, its median and its kurtosis.
        lowest_limits: For each layer, the lowest limit that a value had to exceed in any piece.
    """

    values: pd.DataFrame
    layers: pd.DataFrame
    lowest_limits: Float[Tensor, " layer"]

    def dims(self) -> list[int]:
        """The massive dimensions, the largest first."""
        return self.values.sort_values("value", key=abs, ascending=False)["dim"].unique().tolist()

    def first_values(self) -> pd.DataFrame:
        """Each value in the layer where its token first has it."""
        return self.values.drop_duplicates(["piece", "position", "dim"])

    def sources(self) -> pd.DataFrame:
        """Each `layer` and `dim` where massive values first appear, and in how many `pieces`."""
        return self.first_values().groupby(["layer", "dim"], as_index=False).agg(pieces=("piece", "nunique"))

    def limits(self) -> pd.DataFrame:
        """The `limit` of every massive `dim`, in each `layer` from the first that has a massive value."""
        layers = self.layers[["layer"]].assign(limit=self.lowest_limits.numpy())[self.values["layer"].min() :]
        return layers.merge(pd.DataFrame({"dim": self.dims()}), how="cross")


def kurtosis(squares: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch"]:
    """He et al.'s measure, from each dimension's sum or mean of squares. It runs from 1 up to the width."""
    return squares.square().mean(-1) / squares.mean(-1).square()


def scored_pieces(model: Any, data: Any, sample: int | None, max_tokens: int | None, seed: int) -> Study:
    """A study that reads the very pieces that it scores. `max_tokens` has a default, but only texts have a length."""
    if isinstance(data, Problems | Task):
        raise InputError("This takes texts, labelled examples, images or audio. For problems, pass their .prompts.")
    is_text = Study(model).parts.modality == "text"
    study = Study(model, data, sample=sample, max_tokens=max_tokens if is_text else None, seed=seed)
    return study.take(range(len(study)))


def survey(study: Study, rule: MassiveRule) -> Survey:
    total = study.total(partial(_measured, rule), positions="all", label="Massive activations")
    values = pd.concat(total.items["values"]).sort_values(["layer", "dim", "piece", "position"], ignore_index=True)
    tokens = values.pop("token")
    if study.parts.modality == "text":
        names = {token: study.parts.tokenizer.decode([token]) for token in tokens.unique()}
        values.insert(3, "token", tokens.map(names).astype(str))

    largest, pieces = total.rows["largest"].max(0)  # A layer is described by the piece with its largest value.
    layer, width = torch.arange(len(largest)), study.parts.d_model
    place, median = total.rows["place"][pieces, layer], total.rows["median"][pieces, layer]
    layers = table_of(layer=layer, largest=largest, dim=place % width, position=place // width, median=median)
    layers["ratio"] = layers["largest"] / layers["median"]
    layers = layers.assign(**{name: kurtosis(squares).numpy() for name, squares in total.sums.items()})
    return Survey(values, layers, rule.limits(total.rows["median"].double().amin(0)))


def _measured(rule: MassiveRule, batch: Batch) -> Tally:
    vectors = batch.stacked().cpu()
    streams = [own.transpose(0, 1) for own in batch.by_row(vectors)]
    medians = torch.stack([median_sizes(stream) for stream in streams])
    largest, place = zip(*(stream.abs().flatten(1).max(1) for stream in streams), strict=True)
    is_massive = vectors.abs() > rule.limits(medians)[batch.owners, :, None]
    vector, layer, dim = is_massive.nonzero().T
    owner, value = batch.owners[vector], vectors[is_massive].double()
    median = medians[owner, layer].double()
    values = table_of(layer=layer, dim=dim, position=batch.positions[vector], token=batch.token_ids[vector])
    values = values.join(table_of(value=value, median=median, ratio=value.abs() / median))
    values = values.join(table_of(example=batch.examples[owner], piece=torch.tensor(batch.rows)[owner]))
    squares = vectors.double().square_()
    return Tally(
        sums={"kurtosis": squares.sum(0), "kurtosis_without": squares.index_fill_(0, vector.unique(), 0).sum(0)},
        rows={"median": medians, "largest": torch.stack(largest), "place": torch.stack(place)},
        items={"values": [values[values["piece"] == row] for row in batch.rows]},
    )
