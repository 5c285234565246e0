"""What the wrong answers look like."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.stats import rate_columns
from mechfourier.core.verdicts import FOUND, listed
from mechfourier.data import Problems
from mechfourier.fourier.arguments import bounded
from mechfourier.fourier.filters.chance import against_shuffling, multiple_of, with_verdicts
from mechfourier.fourier.space import wrapped
from mechfourier.plots import charts
from mechfourier.study import INTACT, Numbers, Study

_NEAR = 6
_MAX_MODULI, _MAX_MODULUS = 1000, 10**9


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ErrorAnalysis(Result):
    """For each `modulus`: the share of wrong numbers that are off by `multiples` of it, and `accuracy` modulo it.

    `shuffled` is the share of multiples if the wrong numbers are shuffled among their problems, and `p_value` tests
    the real share against that.

    Attributes:
        errors: Each problem's answer, prediction and error. They are NaN where the prediction was not a number.
            Round a circle of residues, the error goes the shorter way.
        by_residue: Accuracy by the answer's residue.
    """

    title = "Errors"
    glossary: ClassVar = {
        "multiples": ("share", "The share of wrong numbers that are off by a multiple of the modulus."),
        "chance": ("share", "What random errors would give."),
        "shuffled": ("share", "What the same wrong numbers give when they are shuffled among their problems."),
        "accuracy": ("share", "The share of predictions with the right remainder."),
    }

    errors: pd.DataFrame
    by_residue: pd.DataFrame

    def summary(self) -> str:
        error = self.errors["error"]
        wrong = self.errors[error.notna() & (error != 0)]
        if (error == 0).all():
            return f"All {len(error):,} predictions are the right number."
        counts = f"Of {len(error):,} predictions, the number is wrong in {len(wrong):,}"
        counts += f" and missing in {error.isna().sum():,}." if error.isna().any() else "."
        if wrong.empty:
            return counts
        predicted, targets = (torch.tensor(wrong[name].to_numpy(float)) for name in ("prediction", "answer"))
        circle = self.provenance.get("circle")
        kinds = {f"off by a multiple of {m}": multiple_of(m) for m in self.table["modulus"] if m != circle}
        kinds[f"off by less than {_NEAR}"] = lambda error: (wrapped(error, circle) if circle else error).abs() < _NEAR
        tests = with_verdicts([against_shuffling(predicted, targets, holds) for holds in kinds.values()])
        found = [
            f"{holds(predicted - targets).double().mean():.0%} are {name}"
            for (name, holds), verdict in zip(kinds.items(), tests["verdict"], strict=True)
            if verdict == FOUND
        ]
        if not found:
            return f"{counts} The errors show no pattern that shuffled predictions would not."
        return f"{counts} Of the wrong numbers, {listed(found)}. That is more than if they were shuffled."

    def figure(self) -> Figure:
        active = "; ".join(label.strip("<>") for label in self.provenance["active"])
        title = f"Errors under {active}" if active else "Errors"
        return charts.error_histogram(self.errors, title=title, tens="circle" not in self.provenance)

    def figures(self) -> list[Figure]:
        return [self.figure(), self.residue_figure()]

    def residue_figure(self) -> Figure:
        """Accuracy by the answer's residue."""
        return charts.chart(
            "bar", self.by_residue, "residue", "accuracy", color="modulus", percent=True, title="Accuracy by residue"
        )


def error_analysis(
    model: Any, problems: Problems, *, moduli: Sequence[int] | None = None, numbers: Numbers = None
) -> ErrorAnalysis:
    """Prediction minus answer, under whatever `patched` has made active.

    Args:
        model: A TransformerLens decoder.
        problems: What to score. After `at_digit`, the answer is that digit.
        moduli: Errors and answers are sorted by their residue modulo each of these: by default 2, 5 and 10. Round a
            circle of residues they must divide its size, and are by default all that do.
        numbers: The number space whose spelling the answers use. By default, the active filters' own.
    """
    study = Study(model, problems, numbers)
    spelling = study.numbers
    circle = len(spelling.values) if spelling.ids else None
    moduli, evidence = _checked_moduli(moduli, circle), study.weigh({}, label="Errors")
    scores, facts, targets = evidence.scores[INTACT], study.provenance(), torch.tensor(study.answers)
    predicted, error = scores["predicted"], scores["predicted"] - targets
    if circle is not None:
        is_residue = (predicted >= spelling.values.start) & (predicted < spelling.values.stop)
        predicted, error = predicted.where(is_residue, math.nan), wrapped(error, circle).where(is_residue, math.nan)
        facts["circle"] = circle
    wrong = error.isfinite() & (error != 0)
    table, by_residue = [], []
    for modulus in moduli:
        holds = multiple_of(modulus)
        row = {"modulus": modulus, **rate_columns("multiples", holds(error[wrong])), "chance": 1 / modulus}
        row |= rate_columns("accuracy", holds(error))
        table.append(row | against_shuffling(predicted[wrong], targets[wrong], holds))
        for residue in torch.unique(targets % modulus).tolist():
            hits = scores.hits[targets % modulus == residue]
            label = {"modulus": modulus, "residue": residue, "problems": len(hits)}
            by_residue.append(label | rate_columns("accuracy", hits))
    return ErrorAnalysis(
        table=with_verdicts(table),
        errors=pd.DataFrame({"answer": study.answers, "prediction": predicted.numpy(), "error": error.numpy()}),
        by_residue=pd.DataFrame(by_residue),
        provenance=facts,
        notes=evidence.notes,
    )


def _checked_moduli(given: Sequence[int] | None, circle: int | None) -> Sequence[int]:
    if given is None:
        return (2, 5, 10) if circle is None else [m for m in range(2, circle + 1) if circle % m == 0]
    for modulus in (moduli := bounded("moduli", given, _MAX_MODULI, least=2, largest=_MAX_MODULUS)):
        if circle is not None and circle % modulus:
            raise InputError(f"moduli= holds {modulus}, but only divisors of {circle} give residues round this circle.")
    return moduli
