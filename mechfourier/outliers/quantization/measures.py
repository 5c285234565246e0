"""How far a rounded model is from the full one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mechfourier.outliers.dimensions.yardstick import FEWEST_EXAMPLES, Yardstick
from mechfourier.study import Batch, Evidence, Scores, Study


class Measure(NamedTuple):
    """What sentences call damage and the things that agree; the least damage that counts, and the usual budget."""

    name: str
    agreeing: str = ""
    floor: float = 0.01
    budget: float = 0.01


_TOKENS = Measure("KL divergence", "top tokens", budget=0.05)
_CLASSES = Measure("KL divergence", "predictions")
_OUTPUT = Measure("squared change of the output")
_MEASURES = {
    "next-token": _TOKENS,
    "masked-LM": _TOKENS,
    "label": _CLASSES,
    "divergence": _CLASSES,
    "similarity": Measure("change in similarities (1 - r)", "nearest texts", floor=0.001),
    "distance": _OUTPUT,
    "regression": _OUTPUT,
    "CTC": Measure("rise in loss"),
}
_HAVE_ANSWERS = ("next-token", "masked-LM", "label")


@dataclass(frozen=True)
class Judge:
    """Scores conditions so that the loss is the distance from the full model, and a hit is agreement with it."""

    yardstick: Yardstick
    objective: str

    @classmethod
    def of(cls, *studies: Study) -> "Judge":
        pooling = "auto" if min(map(len, studies)) >= FEWEST_EXAMPLES else None
        yardstick = Yardstick.of(studies[0].parts, pooling)
        return cls(yardstick, yardstick.facts.get("objective", studies[0].objective))

    @property
    def measure(self) -> Measure:
        return _MEASURES[self.objective]

    def weigh(self, study: Study, conditions: Mapping[Any, Any], **options: Any) -> Evidence:
        if self.objective in _HAVE_ANSWERS:
            options |= {"observe": {"as loss": "kl", "as hits": "agreement"}, "derive": _as_observed}
        elif self.objective == "regression":
            options |= {"observe": {"as loss": _squared_change}, "derive": _as_observed}
        elif self.objective == "CTC":
            options["derive"] = _by_rise
        return self.yardstick.weigh(study, conditions, **options)

    def chance(self, study: Study) -> float | None:
        """The accuracy of always giving the commonest answer, where the data has answers."""
        if self.objective not in _HAVE_ANSWERS:
            return None
        counts = study.total(_answer_counts, layers=0, logits=True, label="Counting answers")
        return float(counts.max() / counts.sum())


def _answer_counts(batch: Batch) -> Tensor:
    return batch.targets.bincount(minlength=batch.logits.shape[1])


def _squared_change(output: Tensor, _targets: Tensor, intact: Tensor) -> Tensor:
    return (output - intact).square().sum(-1)


def _as_observed(_name: Any, scores: Scores, _intact: Scores) -> dict[str, Tensor]:
    return {"loss": scores["as loss"], "hits": scores.others.get("as hits", scores.hits), "right": scores.hits}


def _by_rise(_name: Any, scores: Scores, intact: Scores) -> dict[str, Tensor]:
    return {"loss": scores.loss - intact.loss, "hits": torch.full_like(scores.hits, torch.nan)}
