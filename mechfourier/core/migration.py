"""Results that were saved in format 1, as today's classes hold them."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, field
from math import nan
from typing import Any

import numpy as np
import pandas as pd

Saved = dict[str, Any]
"""A result's fields, by name."""


@dataclass(frozen=True)
class Change:
    """How one class differs from its form in format 1. The parts apply in this order.

    Attributes:
        kind: The class that has taken its place.
        retired: Fields and columns that have no successor. They are kept in `provenance["retired"]`.
        fields: Each field's present name, or None if it repeated another.
        columns: The same for the columns of its table.
        new_columns: For a column that the table may lack, its value or a function of the table.
        new_fields: For a field that the file may lack, its value or a function of the fields.
        rewritten: For a field that changes in any other way, a function of the fields.
    """

    kind: str | None = None
    retired: Collection[str] = ()
    fields: Mapping[str, str | None] = field(default_factory=dict)
    columns: Mapping[str, str | None] = field(default_factory=dict)
    new_columns: Mapping[str, Any] = field(default_factory=dict)
    new_fields: Mapping[str, Any] = field(default_factory=dict)
    rewritten: Mapping[str, Callable[[Saved], Any]] = field(default_factory=dict)


def _unmeasured(*columns: str) -> dict[str, float]:
    return dict.fromkeys(columns, nan)


def _with_outlier_verdicts(saved: Saved) -> pd.DataFrame:
    table = saved["table"]
    if "verdict" in table or not saved["confirmed"]:
        return table
    cases = [table["role"] != "candidate", table["outlier"], table["damage_high"] > saved["provenance"]["threshold"]]
    return table.assign(verdict=np.select(cases, ["", "outlier", "undecided"], "not one"))


_GAIN = _unmeasured("gain", "gain_low", "gain_high")

CHANGES: dict[str, Change] = {
    "Outliers": Change(retired=["together"], rewritten={"table": _with_outlier_verdicts}),
    "Planes": Change(new_columns=_unmeasured("token_r2") | _GAIN),
    "Probes": Change(
        new_columns=_unmeasured("p_value", "token_kappa")
        | _GAIN
        | {"readable": lambda table: (table["kappa"] >= 0.5) & ~(table["p_value"] > 0.05)}
    ),
}


def from_format_1(kind: str, saved: Saved) -> tuple[str, Saved]:
    """The name of the class that holds such a result, and its fields."""
    change = CHANGES.get(kind, Change())
    content = {
        new: value for old, value in _retire(saved, change.retired).items() if (new := change.fields.get(old, old))
    }
    content["table"] = _changed(content["table"], change.columns, change.new_columns)
    for name, value in change.new_fields.items():
        if name not in content:
            content[name] = value(content) if callable(value) else copy(value)
    return change.kind or kind, content | {name: rewrite(content) for name, rewrite in change.rewritten.items()}


def _retire(saved: Saved, names: Collection[str]) -> Saved:
    table = saved["table"]
    retired = {name: table[name].tolist() for name in names if name in table}
    for name in saved.keys() & set(names):
        retired[name] = saved[name].to_dict("list") if isinstance(saved[name], pd.DataFrame) else saved[name]
    if not retired:
        return saved
    kept = {name: value for name, value in saved.items() if name not in names}
    provenance = saved["provenance"] | {"retired": retired}
    return kept | {"table": table.drop(columns=list(names), errors="ignore"), "provenance": provenance}


def _changed(table: pd.DataFrame, names: Mapping[str, str | None], added: Mapping[str, Any]) -> pd.DataFrame:
    kept = table.drop(columns=[old for old, new in names.items() if new is None and old in table])
    renamed = kept.rename(columns=names)
    return renamed.assign(**{name: value for name, value in added.items() if name not in renamed})
