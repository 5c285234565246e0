"""Setting a dimension's numbers beside those of its controls, in tables and in summaries."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from mechfourier.core.reading import Glossary
from mechfourier.core.stats import p_value
from mechfourier.evaluation.verdicts import verdict
from mechfourier.interventions.controls import DRAWS

REMOVAL_CONTROLS = {"dims": "as many random dimensions", "push": "a random push of the same length"}
P_VALUES: Glossary = {
    "p_dims": ("p_value", "How often as many random dimensions do as much."),
    "p_push": ("p_value", "How often a random push, as long for each vector as the real change, does as much."),
    "p_value": ("p_value", "The larger of the two. A finding survives both controls at 0.05 or less."),
}
RANDOM_RANGE: Glossary = {
    "random_min": ("number", "The least of the random dimensions' values, each taken where it is strongest."),
    "random_max": ("number", "The greatest of those values."),
}


def judged(p_values: Mapping[str, float], draws: int, beats: str = "random dimensions") -> str:
    """The verdict on some findings. With too few draws none could hold, and to say that they failed would mislead."""
    if 0 < draws < DRAWS:
        return f"A test against {beats} takes {DRAWS} draws, and this has {draws}."
    return verdict(p_values, beats=beats)


def p_columns(p_values: Mapping[str, float]) -> dict[str, float]:
    """A removal's p-value against each control, and the larger of them."""
    columns = {f"p_{kind}": p_values.get(kind, math.nan) for kind in REMOVAL_CONTROLS}
    return columns | {"p_value": max(p_values.values(), default=math.nan)}


def removal_verdicts(names: Sequence[str], rows: pd.DataFrame, draws: pd.DataFrame) -> list[str]:
    """The verdict against each control, on those of the rows that have `p_columns`.

    Args:
        names: What to call each row.
        rows: The removals.
        draws: Their controls' draws, with the columns `control` and `draw`.
    """
    if draws.empty:
        return []
    sentences = []
    for kind, beats in REMOVAL_CONTROLS.items():
        p_values = {name: p for name, p in zip(names, rows[f"p_{kind}"], strict=True) if not math.isnan(p)}
        if p_values:
            sentences.append(judged(p_values, draws["draw"][draws["control"] == kind].nunique(), beats))
    return sentences


def strongest(table: pd.DataFrame, value: str) -> pd.DataFrame:
    """Each real dimension's row where the magnitude of `value` is largest, ranked among the random dimensions.

    Every random dimension is taken at its own largest too, so the choice of a row cannot flatter the p-value. A
    dimension that has no value anywhere keeps its first row, and gets no p-value.
    """
    best = table.loc[table[value].abs().fillna(-1).groupby(table["dim"], sort=False).idxmax()]
    real, chance = best[~best["control"]], best[value][best["control"]].abs().fillna(0)
    p_values = [p_value(abs(own), chance.tolist()) for own in real[value]]
    return real.assign(random_min=chance.min(), random_max=chance.max(), p_value=p_values)


def dims_verdict(best: pd.DataFrame, table: pd.DataFrame) -> str:
    """The verdict on what `strongest` gave for a table."""
    tested = best.dropna(subset="p_value")
    draws = table["dim"][table["control"]].nunique()
    if draws and tested.empty:
        return "There is nothing to set against random dimensions."
    return judged(dict(zip(tested["dim"].map(str), tested["p_value"], strict=True)), draws)
