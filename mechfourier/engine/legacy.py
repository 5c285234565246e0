"""Conditions by index, for the analyses that are not yet on named conditions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Condition
from mechfourier.core.stats import rate_columns, ratio_columns
from mechfourier.engine.answers import ProblemSet, competence_notes, spelling_notes
from mechfourier.engine.prompts import Prompts
from mechfourier.engine.samples import Samples
from mechfourier.engine.scoring import score
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import Backend

prepare = ProblemSet


def over_prompts(
    backend: Backend, prompts: Any, work: Any, description: str, *, trial: Condition = (), origin: Any = None
) -> Tally:
    dataset = prompts if isinstance(prompts, Prompts) else Prompts(backend, prompts)
    return dataset.total(work, description, conditions=[(), trial] if trial else [()])


@dataclass(frozen=True)
class Outcomes:
    correct: Tensor
    loss: Tensor
    predicted: Tensor
    answers: Tensor

    @classmethod
    def of(cls, total: Tally, problems: Any) -> "Outcomes":
        rows = total.rows
        return cls(rows["hits"].bool(), rows["loss"], rows["predicted"], torch.tensor(problems.targets).double())

    def scores(self, condition: int) -> dict[str, float]:
        return rate_columns("accuracy", self.correct[:, condition]) | {"loss": float(self.loss[:, condition].mean())}

    def right_modulo(self, condition: int, modulus: float) -> Tensor:
        return (self.predicted[:, condition] - self.answers) % modulus == 0

    def notes(self, backend: Backend) -> list[str]:
        return competence_notes(backend, self.correct[:, 0]) + self.spelling_notes()

    def spelling_notes(self) -> list[str]:
        return spelling_notes((self.predicted[:, 0] == self.answers) & ~self.correct[:, 0])


class Judge:
    def __init__(self, backend: Backend, problems: Any, found: ProblemSet) -> None:
        self._found = found

    def tally(self, batch: Any, conditions: Sequence[Condition], observe: Any = None) -> Tally:
        parts: Any = dict(self._found.score(batch, dict(enumerate(conditions)), observe))
        names = [name for name, value in parts[0].items() if isinstance(value, Tensor)]
        return Tally(rows={name: torch.stack([parts[i][name] for i in range(len(parts))], dim=1) for name in names})


def run_conditions(
    backend: Backend, problems: Any, conditions: Sequence[Condition], description: str, numbers: Any = None
) -> Outcomes:
    found = ProblemSet(backend, problems, numbers)
    judge = Judge(backend, problems, found)
    total = found.total(lambda batch: judge.tally(batch, conditions), description, conditions=conditions)
    return Outcomes.of(total, problems)


@dataclass(frozen=True)
class Losses:
    loss: Tensor
    hits: Tensor
    count: Tensor
    trials: Tensor

    def row(self, conditions: int | Sequence[int]) -> dict[str, float]:
        chosen = [conditions] if isinstance(conditions, int) else list(conditions)
        loss = self.loss[:, chosen].mean(1)
        return {
            "loss": float(loss.sum() / self.count.sum()),
            "accuracy": float(self.hits[:, chosen].mean(1).sum() / self.trials.sum()),
            **ratio_columns("damage", loss - self.loss[:, 0], self.count),
        }


def sweep(
    samples: Samples, conditions: Sequence[Condition], description: str, observe: Callable[..., list] | None = None
) -> tuple[Losses, Tally]:
    seen: Any = observe and (lambda batch, logits: {"seen": observe(batch, logits)})
    scores = list(score(samples, dict(enumerate([(), *conditions])), description, seen).values())
    loss, hits = (torch.stack([getattr(each, name) for each in scores], dim=1) for name in ("loss", "hits"))
    items: Any = {index: each["seen"] for index, each in enumerate(scores) if observe}
    return Losses(loss, hits, scores[0].count, scores[0].trials), Tally(items=items)
