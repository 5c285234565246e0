"""What the results of removals say and show."""

import pandas as pd

from mechfourier.plots.evidence import control_name


def removal_sentences(removed: str, row: pd.Series) -> str:
    """What a row of the evidence table lost, and what its hardest control loses."""
    before = row["accuracy"] - row["accuracy_change"]
    if abs(row["accuracy_change"]) >= 0.005:
        sentence = f"Without {removed} the model gets {row['accuracy']:.1%} right, against {before:.1%} intact."
        control = f"it gets {row['control_accuracy']:.1%}"
    else:
        sentence = (
            f"Without {removed} the model still gets {before:.1%} right, and its loss changes by {row['damage']:+.2g}."
        )
        control = f"the loss is {row['control_loss']:.2g}, against {row['loss']:.2g}"
    return f"{sentence} With {control_name(row['control'])} instead {control}." if row["draws"] else sentence


def shown(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Those of these columns that say something in this table, each with its interval."""
    if "q_value" in table and table["q_value"].isna().all():
        table = table.drop(columns=["control", "verdict"], errors="ignore")
    wanted = [name + end for name in names for end in ("", "_low", "_high")]
    return table[[name for name in wanted if name in table and table[name].notna().any()]]
