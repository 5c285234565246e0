"""Whether a model answers problems rightly, under any number of conditions."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechfourier.core.edit import Edit
from mechfourier.core.errors import InputError, warn
from mechfourier.core.stats import rate_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.data.tokenizing import Tokenized, tokenize
from mechfourier.models.anatomy import Anatomy
from mechfourier.models.batching import Tally
from mechfourier.models.hooks import numbers_in_use
from mechfourier.models.prompts import PromptBatch, over_prompts

COMPETENT = 0.5
"""Below this accuracy, a model is told that it cannot do the task."""

Metric = Callable[[Tensor, Tensor], Tensor]
Observer = Callable[[Tensor, Tensor], None]
"""Is shown the logits for each problem's first answer token, and that token."""
Condition = Sequence[Edit]


def prepare(anatomy: Anatomy, problems: Problems, numbers: Numbers = None) -> Tokenized:
    """Tokenize problems for a model, in the spelling of any filter that is active on it."""
    anatomy.require_head("Answering problems", "causal")
    numbers = numbers_in_use(anatomy, numbers)
    return tokenize(problems, anatomy.tokenizer, anatomy.model.cfg.default_prepend_bos, anatomy.context, numbers)


@dataclass(frozen=True)
class Outcomes:
    """How each problem went under each condition. A prediction that is not a number is NaN."""

    correct: Bool[Tensor, "problem condition"]
    loss: Float[Tensor, "problem condition"]
    predicted: Float[Tensor, "problem condition"]
    answers: Float[Tensor, " problem"]

    @classmethod
    def of(cls, total: Tally, problems: Problems) -> "Outcomes":
        rows = total.rows
        return cls(rows["correct"], rows["loss"], rows["predicted"], torch.tensor(problems.answers).double())

    def scores(self, condition: int) -> dict[str, float]:
        return rate_columns("accuracy", self.correct[:, condition]) | {"loss": float(self.loss[:, condition].mean())}

    def right_modulo(self, condition: int, modulus: float) -> Bool[Tensor, " problem"]:
        return (self.predicted[:, condition] - self.answers) % modulus == 0

    def notes(self, anatomy: Anatomy) -> list[str]:
        """Warnings about the first condition, taken to be the intact model."""
        return competence_notes(anatomy, self.correct[:, 0]) + self.spelling_notes()

    def spelling_notes(self) -> list[str]:
        return spelling_notes((self.predicted[:, 0] == self.answers) & ~self.correct[:, 0])


def competence_notes(anatomy: Anatomy, correct: Tensor) -> list[str]:
    if (accuracy := float(correct.float().mean())) >= COMPETENT:
        return []
    return [
        warn(
            f"{anatomy.name} cannot do this task: its accuracy is {accuracy:.1%}. "
            "Any pattern found in it is not a mechanism for right answers."
        )
    ]


def spelling_notes(right_but_respelled: Tensor) -> list[str]:
    if (share := float(right_but_respelled.float().mean())) < 0.02:
        return []
    return [
        warn(
            f"On {share:.0%} of the problems the model gives the right number in the other spelling, with or without a "
            "leading space, which counts as wrong. To use that spelling, list its tokens: "
            'numbers=[f" {n}" for n in range(360)], for example.'
        )
    ]


def read_number(text: str, spelling: Spelling) -> float:
    """The number that some generated text starts with, or NaN."""
    if spelling.words:
        names = [word.strip() for word in spelling.words]
        return names.index(text.strip()) if text.strip() in names else math.nan
    found = re.match(r" ?(0|-?[1-9][0-9]{0,17})(?![0-9])", text)
    return float(found[1]) if found else math.nan


class TokenValues:
    """The number that each token is, or NaN."""

    def __init__(self, tokenizer: Any, spelling: Spelling) -> None:
        self._value = cache(lambda token: read_number(tokenizer.decode([token]), spelling))

    def __call__(self, tokens: Tensor) -> Tensor:
        return torch.tensor([self._value(token) for token in tokens.tolist()], dtype=torch.float64)


class Judge:
    """Scores batches of tokenized problems.

    An answer of one token is right if it is the top token of the whole vocabulary. A longer one is decoded greedily
    until the number ends. `decode=True` decodes every answer, as does a tokenizer that writes digit by digit.
    """

    def __init__(self, anatomy: Anatomy, problems: Problems, found: Tokenized, *, decode: bool = False) -> None:
        self._anatomy, self._found, self._values = anatomy, found, problems.answers
        self._always_decode = decode or found.spelling.by_digit
        self._values_of = TokenValues(anatomy.tokenizer, found.spelling)

    def tally(self, batch: PromptBatch, conditions: Sequence[Condition], observe: Observer | None = None) -> Tally:
        parts = [self.judge(batch, condition, observe) for condition in conditions]
        names = ("correct", "loss", "predicted")
        return Tally(rows={name: torch.stack([part[name] for part in parts], dim=1) for name in names})

    def judge(self, batch: PromptBatch, edits: Condition, observe: Observer | None = None) -> dict[str, Any]:
        answers = [self._found.answers[row] for row in batch.rows]
        after = [answer[:-1] for answer in answers]
        logits = batch.run(edits=edits, after=after if any(after) else ()).logits
        targets = torch.tensor([token for answer in answers for token in answer], device=logits.device)
        lengths = torch.tensor([len(answer) for answer in answers])
        firsts, owners = lengths.cumsum(0) - lengths, torch.arange(len(answers)).repeat_interleave(lengths)
        by_token = cross_entropy(logits, targets, reduction="none").cpu().double()
        loss = torch.zeros(len(answers), dtype=torch.float64).index_add_(0, owners, by_token)
        top = logits.argmax(-1).cpu()[firsts]
        correct, predicted = top == targets.cpu()[firsts], self._values_of(top)
        written = [[token] for token in top.tolist()]
        if (decoded := (lengths > 1) | self._always_decode).any():
            self._decode(batch, edits, written, decoded.tolist())
            numbers = [read_number(self._anatomy.tokenizer.decode(ids), self._found.spelling) for ids in written]
            predicted = torch.tensor(numbers, dtype=torch.float64)
            wanted = torch.tensor([self._values[row] for row in batch.rows], dtype=torch.float64)
            correct = torch.where(decoded, predicted == wanted, correct)
        if observe:
            observe(logits[firsts], targets[firsts])
        return {"correct": correct, "loss": loss, "predicted": predicted, "written": written}

    def _decode(self, batch: PromptBatch, edits: Condition, written: list[list[int]], wanted: list[bool]) -> None:
        """Extend `written` until each wanted number has ended, or has more digits than its answer."""

        def unfinished(place: int) -> bool:
            row, ids = batch.rows[place], written[place]
            room = min(len(str(self._values[row])) + 2, self._anatomy.context - len(self._found.rows[row]) + 1)
            is_open = re.fullmatch(r" ?-?[0-9]*", self._anatomy.tokenizer.decode(ids))
            return wanted[place] and len(ids) < room and is_open is not None

        while any(going := [unfinished(place) for place in range(len(written))]):
            after = [ids if goes else [] for ids, goes in zip(written, going, strict=True)]
            top = batch.run(edits=edits, after=after).logits.argmax(-1).tolist()
            end = -1
            for ids, fed in zip(written, after, strict=True):
                end += 1 + len(fed)
                if fed:
                    ids.append(top[end])


def call_metric(metric: Metric, logits: Tensor, targets: Tensor) -> Tensor:
    values = torch.as_tensor(metric(logits, targets)).detach().cpu().double()
    if values.shape != (len(logits),):
        raise InputError(
            f"metric= must return one value for each row of its logits, but returned {list(values.shape)}."
        )
    return values


def run_conditions(
    anatomy: Anatomy, problems: Problems, conditions: Sequence[Condition], description: str, numbers: Numbers = None
) -> Outcomes:
    """Score the problems under each condition. Put the intact model, `()`, first: the others then reuse its run."""
    found = prepare(anatomy, problems, numbers)
    judge = Judge(anatomy, problems, found)
    total = over_prompts(
        anatomy, found.rows, lambda batch: judge.tally(batch, conditions), description, trial=conditions[-1]
    )
    return Outcomes.of(total, problems)
