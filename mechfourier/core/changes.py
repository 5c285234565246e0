"""How a class of result differs from its form in an earlier format."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

Saved = dict[str, Any]
"""A result's fields, by name."""


@dataclass(frozen=True)
class Change:
    """One class's changes, which apply in this order.

    Attributes:
        retired: Fields and columns that have no successor. They are kept in `provenance["retired"]`.
        fields: Each field's present name, or None if it repeated another.
        columns: The same for the columns of its table.
        new_columns: For a column that the table may lack, its value or a function of the table.
        new_fields: For a field that the file may lack, its value or a function of the fields.
        rewritten: For a field that changes in any other way, a function of the fields.
    """

    retired: Collection[str] = ()
    fields: Mapping[str, str | None] = field(default_factory=dict)
    columns: Mapping[str, str | None] = field(default_factory=dict)
    new_columns: Mapping[str, Any] = field(default_factory=dict)
    new_fields: Mapping[str, Any] = field(default_factory=dict)
    rewritten: Mapping[str, Callable[[Saved], Any]] = field(default_factory=dict)

    def applied_to(self, saved: Saved) -> Saved:
        kept = _retire(saved, self.retired)
        content = {new: value for old, value in kept.items() if (new := self.fields.get(old, old))}
        content["table"] = changed(content["table"], self.columns, self.new_columns)
        for name, value in self.new_fields.items():
            if name not in content:
                content[name] = value(content) if callable(value) else copy(value)
        return content | {name: rewrite(content) for name, rewrite in self.rewritten.items()}


def _retire(saved: Saved, names: Collection[str]) -> Saved:
    table = saved["table"]
    retired = {name: table[name].tolist() for name in names if name in table and name not in saved}
    table = table.drop(columns=list(retired))
    for name in saved.keys() & set(names):
        retired[name] = saved[name].to_dict("list") if isinstance(saved[name], pd.DataFrame) else saved[name]
    if not retired:
        return saved
    kept = {name: value for name, value in saved.items() if name not in names}
    provenance = saved["provenance"] | {"retired": retired}
    return kept | {"table": table, "provenance": provenance}


def changed(table: pd.DataFrame, names: Mapping[str, str | None], added: Mapping[str, Any]) -> pd.DataFrame:
    kept = table.drop(columns=[old for old, new in names.items() if new is None and old in table])
    renamed = kept.rename(columns=names)
    return renamed.assign(**{name: value for name, value in added.items() if name not in renamed})
