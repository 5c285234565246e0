"""The one test of steering, for waves in the readout and for fitted planes: do the answers go where they should?"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mechfourier.core.stats import interval_columns, rate_interval
from mechfourier.study import Evidence, Scores, Study, Trial


class Turn(NamedTuple):
    """Some steering, and the predictions that it should give.

    Attributes:
        steering: The intervention.
        expected: The number for each example of the study's data, or NaN where it does not count.
        modulus: Only the remainder has to match. With None, the number itself has to.
    """

    steering: Any
    expected: Tensor
    modulus: int | None = None


def weigh_turns(study: Study, conditions: Mapping[Any, Any], **options: Any) -> Evidence:
    """`Study.weigh`, where each `Turn` is judged by the share of the answers that `moved` as it expects.

    A turn for which none of the study's problems counts is left out.
    """

    def example(_logits: Tensor, _targets: Tensor, rows: Tensor) -> Tensor:
        return rows

    def derive(name: Any, scores: Scores, intact: Scores) -> dict[str, Tensor]:
        if not isinstance(turn := conditions.get(name), Turn):
            return {}
        expected, predicted = turn.expected[scores["example"].long()], scores["predicted"]
        miss, counts = predicted - expected, expected.isfinite().double()
        outcomes = {
            "moved": (miss if turn.modulus is None else miss % turn.modulus) == 0,
            "stayed": predicted == scores["answer"],
            "changed": predicted.nan_to_num(math.inf) != intact["predicted"].nan_to_num(math.inf),
            "loss": scores.loss,
        }
        return {key: counts * value for key, value in outcomes.items()} | {"count": counts}

    trials = {
        name: Trial(own.steering, measure="moved", direction="rise") if isinstance(own, Turn) else own
        for name, own in conditions.items()
        if not isinstance(own, Turn) or own.expected[study.examples].isfinite().any()
    }
    return study.weigh(trials, observe={"example": example}, derive=derive, **options)


def turn_columns(evidence: Evidence, names: Iterable[Any]) -> dict[str, float]:
    """`moved`, `stayed` and `changed` over some turns. The interval takes problems, not turns, as independent."""
    if not (scores := [evidence.scores[name] for name in names if name in evidence.scores]):
        return {"problems": 0, "moved": math.nan}
    counts = torch.stack([own.count for own in scores]).sum(0)
    totals = {key: torch.stack([own[key] for own in scores]).sum(0) for key in ("moved", "stayed", "changed")}
    moved = rate_interval(totals.pop("moved")[counts > 0], counts[counts > 0])
    shares = {key: float(total.sum() / counts.sum()) for key, total in totals.items()}
    return {"problems": int((counts > 0).sum()), **interval_columns("moved", *moved), **shares}


def pooled_verdict(evidence: Evidence, names: Iterable[Any]) -> dict[str, Any]:
    """The control and the verdict of the weakest of some turns."""
    places = [list(evidence.scores).index(name) for name in names if name in evidence.scores]
    weakest = evidence.table().iloc[places].sort_values(["q_value", "control_moved"]).iloc[-1]
    return weakest[["control", "control_moved", "draws", "p_value", "q_value", "verdict"]].to_dict()
