"""What the wrong answers look like."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.edit import as_indices
from mechfourier.core.errors import check_count
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import rate_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.legacy import run_conditions
from mechfourier.models.backends import backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ErrorAnalysis(Result):
    """For each `modulus`: the share of wrong numbers that are off by `multiples` of it, and `accuracy` modulo it.

    Attributes:
        errors: Each problem's answer, prediction and error. They are NaN where the prediction was not a number.
        by_residue: Accuracy by the answer's residue.
    """

    title = "Errors"

    errors: pd.DataFrame
    by_residue: pd.DataFrame

    def summary(self) -> str:
        error = self.errors["error"]
        wrong = error[error.notna() & (error != 0)]
        counts = (
            f"Of {len(error):,} predictions, {len(wrong):,} are wrong numbers and {error.isna().sum():,} no number."
        )
        if wrong.empty:
            return counts
        shares = ", ".join(f"{row.multiples:.0%} of {row.modulus}" for row in self.table.itertuples())
        return f"{counts} {(wrong.abs() < 6).mean():.0%} of the errors are under 6. As multiples: {shares}."

    def figure(self) -> Figure:
        active = "; ".join(label.strip("<>") for label in self.provenance["active"])
        return charts.error_histogram(self.errors, title=f"Errors under {active}" if active else "Errors")

    def figures(self) -> list[Figure]:
        return [self.figure(), self.residue_figure()]

    def residue_figure(self) -> Figure:
        """Accuracy by the answer's residue."""
        return charts.chart(
            "bar", self.by_residue, "residue", "accuracy", color="modulus", percent=True, title="Accuracy by residue"
        )


def error_analysis(
    model: Any, problems: Problems, *, moduli: Sequence[int] = (2, 5, 10), numbers: Numbers = None
) -> ErrorAnalysis:
    """Prediction minus answer, under whatever `patched` has made active."""
    moduli = as_indices("moduli", moduli)
    for modulus in moduli or [0]:
        check_count("moduli", modulus, 2)
    backend = backend_of(model)
    outcomes = run_conditions(backend, problems, [()], "Errors", numbers)
    error = outcomes.predicted[:, 0] - outcomes.answers
    wrong = error[error.isfinite() & (error != 0)]
    table = [
        {"modulus": modulus, **rate_columns("multiples", wrong % modulus == 0), "chance": 1 / modulus}
        | rate_columns("accuracy", outcomes.right_modulo(0, modulus))
        for modulus in moduli
    ]
    by_residue = [
        {"modulus": modulus, "residue": int(residue), "problems": len(correct), **rate_columns("accuracy", correct)}
        for modulus in moduli
        for residue in torch.unique(outcomes.answers % modulus)
        for correct in [outcomes.correct[outcomes.answers % modulus == residue, 0]]
    ]
    errors = pd.DataFrame(
        {"answer": problems.answers, "prediction": outcomes.predicted[:, 0].numpy(), "error": error.numpy()}
    )
    facts = model_facts(backend)
    return ErrorAnalysis(
        table=pd.DataFrame(table),
        errors=errors,
        by_residue=pd.DataFrame(by_residue),
        provenance=provenance(**facts, examples=len(problems)),
        notes=outcomes.spelling_notes() if facts["active"] else outcomes.notes(backend),
    )
