"""The columns in which a projection's three controls are reported."""

import math
from collections.abc import Hashable

import pandas as pd

from mechfourier.core.reading import Glossary
from mechfourier.evaluation.evidence import Evidence

_PREFIXES = {"directions": "control", "components": "component_control", "push": "push_control"}

GLOSSARY: Glossary = {
    "leakage": ("share", "The share of the change to the spectrum that lands on other periods."),
    "control_accuracy": ("share", "The mean accuracy without as many random directions."),
    "component_control_accuracy": ("share", "The mean accuracy without as many random components."),
    "push_control_accuracy": ("share", "The mean accuracy under a random push as long as the real change."),
    "p_value": ("p_value", "How often a draw raises the loss as much, for the control that comes closest."),
}
SHOWN = [*(f"{prefix}_accuracy" for prefix in _PREFIXES.values()), "p_value"]


def control_columns(evidence: Evidence, name: Hashable) -> dict[str, float]:
    """Each control's mean accuracy and loss, their ranges and its p-value; then the largest p-value."""
    p_values, columns = evidence.p_values(name), dict[str, float]()
    for kind, prefix in _PREFIXES.items():
        columns |= evidence.control_columns(name, kind, prefix)
        columns[f"{prefix}_p_value"] = p_values.get(kind, math.nan)
    return columns | {"p_value": max(p_values.values(), default=math.nan)}


def shown(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Those of these columns that the table has a value for, each with its interval."""
    wanted = [name + end for name in names for end in ("", "_low", "_high")]
    return table[[name for name in wanted if name in table and table[name].notna().any()]]
