"""What the analyses that only read states share: their tokens, their random dimensions, and their verdicts."""

from collections.abc import Callable
from typing import Any, TypedDict

import pandas as pd

from mechfourier.core.edit import Indices, Point
from mechfourier.core.errors import InputError
from mechfourier.core.reading import Glossary
from mechfourier.core.stats import LEVEL
from mechfourier.core.tables import long_table
from mechfourier.core.verdicts import ROUNDS, VERDICT_COLUMNS, Contest, judged, listed, verdict_sentences
from mechfourier.outliers.dimensions.zeroing import checked_dims, drawn_dims
from mechfourier.study import Batch, Study

LAYER_OR_EMBEDDING: Glossary = {"layer": ("label", "The layer, counting from 0. Layer -1 is the embedding.")}
STRONGEST: Glossary = {
    "special_tokens": ("label", "Whether special tokens, such as [CLS], are counted."),
    "random_max": ("number", "The most that a random dimension reaches, in magnitude, where it is strongest."),
}
_FEWEST_TOKENS = 10
_MORE_TEXT = "Sixteen short paragraphs are enough."


class ReadOptions(TypedDict, total=False):
    """Which tokens are read. `Study` and `Study.total` describe these."""

    skip_massive: bool
    sample: int | None
    max_tokens: int | None
    seed: int


class Tracking:
    """A study of some dimensions' values in every token, beside those of random dimensions.

    Attributes:
        columns: The dimensions, and then their controls. By default there are enough of those to find any one of them.
        layers: The layers of the hidden states, from -1 for the embedding.
    """

    def __init__(
        self, model: Any, data: Any, dims: Indices, controls: int | None, *, skip_massive: bool = False, **sampling: Any
    ) -> None:
        self.study = study = Study(model, data, numbers=None, **sampling).unscored()
        self.dims, self._skip_massive = checked_dims(study.parts, dims), skip_massive
        self._controls = min(round(len(self.dims) / LEVEL) - 1, ROUNDS[-1]) if controls is None else controls
        drawn = drawn_dims(study.parts, self.dims, 1, study.draws(self._controls))
        self.columns = self.dims + [dim for (dim,) in drawn if dim not in self.dims]
        self.layers = [-1, *study.parts.layers()]

    def total(self, function: Callable[[Batch], Any], label: str, **options: Any) -> Any:
        """`Study.total` over every token, by default of the hidden state after the embedding and after each block."""
        options = {"sites": [Point("embed"), *self.study.parts.points(["resid"])]} | options
        return self.study.total(function, positions="all", skip_massive=self._skip_massive, label=label, **options)

    def check_enough(self, count: float, purpose: str, kind: str = "tokens") -> None:
        skipping = "skip_massive=True leaves out each token with a massive value. Give more data, or leave it off."
        check_enough(count, purpose, kind, skipping if self._skip_massive else _MORE_TEXT)

    def table(self, axes: dict[str, Any], **values: Any) -> pd.DataFrame:
        """A row for each combination of some axes, of which "dim" is one, and a column for each array with those."""
        table = long_table(axes, **values)
        table.insert(list(axes).index("dim") + 1, "random", ~table["dim"].isin(self.dims))
        return table

    def provenance(self, **facts: Any) -> dict[str, Any]:
        own = {"dims": self.dims, "controls": self._controls, "skip_massive": self._skip_massive}
        return self.study.provenance(**own | facts)


def check_enough(count: float, purpose: str, kind: str = "tokens", remedy: str = _MORE_TEXT) -> None:
    if count < _FEWEST_TOKENS:
        needs = f"{purpose} needs at least {_FEWEST_TOKENS} {kind}"
        raise InputError(f"There is too little data: {needs}, and this gives {count:.0f}. {remedy}")


def strongest(table: pd.DataFrame, value: str) -> pd.DataFrame:
    """Each real dimension's row where the magnitude of `value` is largest, with its verdict among the random ones.

    Every random dimension is taken at its own largest too, so the choice of a row cannot flatter the p-value. A
    dimension that has no value anywhere keeps its first row, and is untested.
    """
    best = table.loc[table[value].abs().fillna(-1).groupby(table["dim"], sort=False).idxmax()]
    real, chance = best[~best["random"]], best[value][best["random"]].abs().fillna(0)
    verdicts = judged({row: Contest(abs(own), draws={"dims": chance.tolist()}) for row, own in real[value].items()})
    tests = pd.DataFrame.from_dict(verdicts, "index")[VERDICT_COLUMNS]
    return real.drop(columns="random").assign(random_max=chance.max()).join(tests)


def strongest_in_words(best: pd.DataFrame, value: str, shown: str) -> str:
    """What `strongest` gave, to follow the name of the value, and the verdicts. `shown` is the value's format."""
    values = listed(
        f"is undefined for dimension {row['dim']}, which never varies"
        if pd.isna(row[value])
        else f"reaches {row[value]:{shown}} for dimension {row['dim']} ({_place(row)})"
        for row in best.to_dict("records")
    )
    if best["random_max"].isna().all():
        return f"{values}. No controls were drawn."
    reach = f"{values}. Random dimensions reach {best['random_max'].max():{shown.lstrip('+')}}."
    if best["p_value"].isna().all():
        return reach
    verdicts = {f"dimension {dim}": verdict for dim, verdict in zip(best["dim"], best["verdict"], strict=True)}
    return f"{reach} {verdict_sentences(verdicts, beats='chance')}"


def _place(row: dict[Any, Any]) -> str:
    layer = "the embedding" if row["layer"] < 0 else f"layer {row['layer']}"
    return f"{layer}, position {row['position']}" if "position" in row else layer
