"""Building a result's tables from tensors, and choosing the columns to show."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from torch import Tensor


def table_of(**columns: Tensor) -> pd.DataFrame:
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})


def long_table(axes: Mapping[str, Iterable[Any]], **values: Tensor) -> pd.DataFrame:
    """A row for each combination of some axes, and a column for each tensor that has those axes."""
    table = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)
    return table.join(table_of(**{name: own.flatten() for name, own in values.items()}))


def concatenated(*tables: pd.DataFrame) -> pd.DataFrame:
    """One table after another. An empty one has no say in the columns' types."""
    return pd.concat([own for own in tables if len(own)] or tables[:1], ignore_index=True)


def shown(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Those of these columns that say something in this table, each with its interval."""
    if "q_value" in table and table["q_value"].isna().all():
        table = table.drop(columns=["control", "verdict"], errors="ignore")
    wanted = [name + end for name in names for end in ("", "_low", "_high")]
    return table[[name for name in wanted if name in table and table[name].notna().any()]]
