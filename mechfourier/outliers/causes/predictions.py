"""Judging a removal by how it shifts the kinds of token that a model predicts."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.core.verdicts import VERDICT_COLUMNS
from mechfourier.outliers.causes.tracking import check_enough
from mechfourier.outliers.dimensions.trials import NONE, RANDOM, Removals
from mechfourier.outliers.dimensions.zeroing import checked_dims, removal_points
from mechfourier.plots.evidence import beside_draws
from mechfourier.study import INTACT, Evidence, Scores, Study

Measure = Callable[[Scores, Scores], dict[str, Any]]
_LABELS = {"removed": NONE}
TESTS = ["control", "draws", *VERDICT_COLUMNS]


def weigh_predictions(
    study: Study, dims: Indices, measure: Measure, category: str, controls: int | None, test_each: bool
) -> tuple[dict[Any, Scores], pd.DataFrame, dict[str, Any]]:
    """The removals' scores, their table, and a result's fields. They are judged by a rise in `measure`'s "statistic".

    The scores hold the "tokens" that are predicted at each position of each piece, plus 1, and 0 where none is.
    """
    study.parts.require_head("Predicting tokens", "masked", "causal")
    if study.objective == "answer":
        raise InputError("The predictions are those of texts, and the data is problems. Give their prompts as texts.")
    removals = Removals(study, checked_dims(study.parts, dims), removal_points(study.parts))
    longest = max(map(len, study.token_ids))

    def predicted(logits: Tensor, _targets: Tensor, positions: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(positions, longest) * (1 + logits.argmax(1).cpu())[:, None]

    def derive(_name: Any, scores: Scores, intact: Scores) -> dict[str, Any]:
        check_enough(int(intact.count.sum()), "a share of predictions")
        return measure(scores, intact)

    aim: dict[str, Any] = {"derive": derive, "measure": "statistic", "direction": "rise", "label": "Predictions"}
    trials = removals.rows(controls, test_each=test_each)
    evidence = study.weigh(trials, observe={"tokens": predicted}, controls=controls, **aim)
    table, draws = (own(_LABELS).rename(columns=_as_shift) for own in (evidence.table, evidence.draws))
    made = provenance(**evidence.provenance, dims=removals.dims)
    fields = {"table": _shares(evidence, category), "draws": draws, "provenance": made, "notes": evidence.notes}
    return evidence.scores, table, fields


def _as_shift(column: str) -> str:
    return column.replace("statistic_change", "shift")


def _shares(evidence: Evidence, column: str) -> pd.DataFrame:
    """Each category's share and its shift from the intact model, with intervals over the pieces."""
    categories = sorted(set().union(*(piece for own in evidence.scores.values() for piece in own["categories"])))
    intact, rows = counted(evidence.scores[INTACT]["categories"], categories), []
    for name, scores in evidence.scores.items():
        counts = counted(scores["categories"], categories)
        for index, category in enumerate(categories):
            share = ratio_columns("share", counts[:, index], counts.sum(1))
            shift = ratio_columns("shift", counts[:, index] - intact[:, index], counts.sum(1))
            rows.append({"removed": NONE if name == INTACT else name, column: category} | share | shift)
    return pd.DataFrame(rows)


def counted(pieces: list[Counter[Any]], categories: list[Any]) -> Tensor:
    """[piece, category]: how many predictions fall in each."""
    return torch.tensor([[piece[category] for category in categories] for piece in pieces], dtype=torch.float64)


def shifts_beside_draws(real: pd.DataFrame, draws: pd.DataFrame, **options: Any) -> list[Figure]:
    """That figure, if anything was drawn."""
    real = real.query(f"removed not in {[NONE, RANDOM]}")
    return [] if draws.empty else [beside_draws(real, draws, "removed", "shift", **options)]
