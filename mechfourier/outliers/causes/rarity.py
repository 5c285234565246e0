"""How the dimensions set rare tokens apart from frequent ones."""

from typing import Any, ClassVar, Unpack

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.data import Counts
from mechfourier.outliers.causes.frequency import count_table, coverage_notes
from mechfourier.outliers.causes.tracking import (
    LAYER_OR_EMBEDDING,
    STRONGEST,
    ReadOptions,
    Tracking,
    strongest,
    strongest_in_words,
)
from mechfourier.plots import dimensions
from mechfourier.study import Batch

_SMALLEST_GROUP = 5


class FrequencyGeometry(Result):
    """By `layer` and `dim`: its mean on `rare` and on `frequent` tokens, and its `share` of the squared `distance`
    between the two groups' mean states. Rows marked `random` are of random dimensions."""

    title = "Rare against frequent tokens"
    glossary: ClassVar = {
        **LAYER_OR_EMBEDDING,
        "random_max": ("share", STRONGEST["random_max"][1]),
        "rare": ("number", "The dimension's mean on rare tokens."),
        "frequent": ("number", "The dimension's mean on frequent tokens."),
        "distance": ("number", "The distance between the two groups' mean states, over all dimensions."),
        "share": ("share", "The dimension's part of the squared distance."),
    }

    def summary(self) -> str:
        found = strongest_in_words(self.overview(), "share", ".1%")
        return f"The share of the squared distance between rare and frequent tokens {found}"

    def overview(self) -> pd.DataFrame:
        """Each dimension in the layer where its share is largest, beside the random ones in theirs."""
        return strongest(self.table, "share")

    def figure(self) -> Figure:
        label = "share of the squared distance"
        return dimensions.lines_over_draws(self.table, "share", label=label, percent=True, title=self.title)


def frequency_geometry(
    model: Any,
    texts: Any,
    dims: Indices,
    counts: Counts,
    *,
    controls: int | None = None,
    **reading: Unpack[ReadOptions],
) -> FrequencyGeometry:
    """How the dimensions set rare tokens apart from frequent ones.

    The frequent tokens make up the commonest third of the counted corpus, and the rare ones its rarest third.

    Args:
        model: A TransformerLens model.
        texts: The texts whose hidden states are read.
        dims: The dimensions to measure, such as `find_outliers(...).dims`.
        counts: How often each token occurs in a corpus, from `mf.count_tokens` or `mf.read_counts`.
        controls: How many random dimensions are measured beside them. By default, enough for a verdict.
        **reading: `skip_massive` leaves out each token that holds a massive value in any layer. `sample`, `max_tokens`
            and `seed` are those of `Study`.
    """
    tracking = Tracking(model, texts, dims, controls, **reading)
    count_of = count_table(tracking.study.parts, counts)
    rare_up_to, frequent_from = _thirds(count_of)

    def sums(batch: Batch) -> tuple[Tensor, ...]:
        states, count = batch.stacked().cpu().double(), count_of[batch.token_ids] * batch.ordinary
        rare, frequent = (count > 0) & (count <= rare_up_to), (count >= frequent_from) & (count > rare_up_to)
        sizes = torch.stack([rare, frequent, count > 0, batch.ordinary]).sum(1)
        return states[rare].sum(0), states[frequent].sum(0), sizes

    on_rare, on_frequent, sizes = tracking.total(sums, "Rare and frequent tokens")
    rare_size, frequent_size, covered, ordinary = sizes.tolist()
    tracking.check_enough(ordinary, "comparing rare and frequent tokens")
    notes = coverage_notes(covered / ordinary)
    if min(rare_size, frequent_size) < _SMALLEST_GROUP:
        raise InputError(
            f"The text has {rare_size:.0f} rare and {frequent_size:.0f} frequent tokens. "
            f"Give more text, with at least {_SMALLEST_GROUP} of each."
        )
    on_rare, on_frequent = on_rare / rare_size, on_frequent / frequent_size
    gaps = (on_frequent - on_rare).square()
    if not gaps.any():
        raise InputError(
            f"Rare and frequent tokens have the same mean state in every layer of {tracking.study.parts.name}."
        )
    squared = gaps.sum(1, keepdim=True).expand_as(gaps)
    values = {"rare": on_rare, "frequent": on_frequent, "distance": squared.sqrt(), "share": gaps / squared}
    axes = {"dim": tracking.columns, "layer": tracking.layers}
    facts = {"rare_up_to": rare_up_to, "frequent_from": frequent_from, "coverage": covered / ordinary}
    return FrequencyGeometry(
        table=tracking.table(axes, **{name: own.T[tracking.columns] for name, own in values.items()}),
        provenance=tracking.provenance(**facts),
        notes=notes,
    )


def _thirds(counts: Tensor) -> list[float]:
    """The counts at which a third and two thirds of the corpus are reached, from its rarest token up."""
    ascending = counts.sort().values
    marks = counts.sum() * torch.tensor([1 / 3, 2 / 3], dtype=torch.float64)
    return ascending[torch.searchsorted(ascending.cumsum(0), marks)].tolist()
