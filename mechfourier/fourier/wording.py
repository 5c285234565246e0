"""What the results of removals say."""

import pandas as pd

from mechfourier.plots.evidence import control_name


def removal_sentences(removed: str, row: pd.Series) -> str:
    """What a row of the evidence table lost, and what its hardest control loses."""
    before, is_changed = row["accuracy"] - row["accuracy_change"], abs(row["accuracy_change"]) >= 0.005
    if is_changed:
        outcome = f"gets {row['accuracy']:.1%} right, against {before:.1%} intact"
    else:
        losses = f"from {row['loss'] - row['damage']:.2g} to {row['loss']:.2g}"
        outcome = f"still gets {before:.1%} right, and its loss goes {losses}"
    if not row["draws"]:
        return f"Without {removed} the model {outcome}."
    control = f"it gets {row['control_accuracy']:.1%}" if is_changed else f"the loss is {row['control_loss']:.2g}"
    return f"Without {removed} the model {outcome}. With {control_name(row['control'])}, {control}."
