"""Which problems an analysis of the next token can read."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError, warn
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.engine.answers import ProblemSet, competence_notes, spelling_notes
from mechfourier.engine.batch import Reading
from mechfourier.engine.logits import top_tokens
from mechfourier.engine.prompts import PromptBatch
from mechfourier.models.backends import Backend
from mechfourier.models.record import active_edits, settled

_MOST_JUDGED = 512


@dataclass(frozen=True)
class Selection:
    """Prompts whose answer is their next token.

    Attributes:
        answer_ids: That token.
        answers: The number that it stands for.
    """

    prompts: ProblemSet
    answer_ids: Tensor
    answers: Tensor
    notes: list[str]

    @property
    def origin(self) -> list[int]:
        """For each prompt, its row among the problems that were given."""
        return self.prompts.origin

    @cached_property
    def judged(self) -> Tensor:
        """An evenly spaced sample, enough to tell whether the model can do the task. The unembedding is costly."""
        return torch.arange(len(self.prompts)) % math.ceil(len(self.prompts) / _MOST_JUDGED) == 0

    def read(self, batch: PromptBatch, points: tuple[Point, ...]) -> tuple[Reading, Tensor]:
        """A batch's activations, and each prompt's top token, or -1 if it is not judged."""
        judged = self.judged[batch.rows]
        reading = batch.run(points=points, logits=judged)
        return reading, torch.full([len(judged)], -1).masked_scatter(judged, top_tokens(reading.logits).cpu())

    def correct(self, top: Tensor) -> Tensor:
        """For each judged prompt, whether its top token is its answer."""
        return (top == self.answer_ids)[self.judged]

    def notes_after(self, top: Tensor) -> list[str]:
        """The notes, with any warning that these top tokens call for."""
        correct = self.correct(top)
        respelled = (self.prompts.values_of(top[self.judged]) == self.answers[self.judged]) & ~correct
        return self.notes + competence_notes(self.prompts.backend, correct) + spelling_notes(respelled)


def one_token_answers(backend: Backend, problems: Problems, numbers: Numbers) -> Selection:
    spelling = settled(backend, numbers)
    found = ProblemSet(backend, problems, spelling)
    if found.spelling.ids and not spelling.ids:
        raise InputError("These problems are token ids, but this model's numbers are text. Give prompts as text.")
    kept = [row for row, answer in enumerate(found.answer_ids) if len(answer) == 1]
    notes = readout_notes(backend) + found.notes
    if len(kept) < len(problems):
        row = next(row for row, answer in enumerate(found.answer_ids) if len(answer) > 1)
        pieces = [found.text_of([token]) for token in found.answer_ids[row]]
        reason = (
            f"answer is several tokens: {problems.answers[row]} is written as {pieces}. Read one digit with "
            "mf.fourier.digit_lens or problems.at_digit, or the hidden state with mf.fourier.operand_spectrum."
        )
        if not kept:
            raise InputError(f"No problem can be read, because every {reason}")
        left_out = f"{len(problems) - len(kept):,} of {len(problems):,} problems are left out"
        notes.append(warn(f"{left_out}, as their {reason}"))
    chosen = found.take(kept)
    answer_ids = [answer[0] for answer in chosen.answer_ids]
    return Selection(
        chosen, torch.tensor(answer_ids), torch.tensor(chosen.targets), notes + circle_notes(spelling, chosen)
    )


def circle_notes(spelling: Spelling, problems: ProblemSet) -> list[str]:
    """A toy model may have a logit for its "=" token, which would put every wave between the bins."""
    size, largest = len(spelling.values), max(problems.targets)
    if not spelling.ids or spelling.given or largest == size - 1 or len(set(problems.targets)) <= largest:
        return []
    return [
        warn(
            f"The answers run from 0 to {largest}, but the circle is all {size} of the model's logits. "
            f"If the others are not numbers, that gives false frequencies: pass numbers={largest + 1}."
        )
    ]


def readout_notes(backend: Backend) -> list[str]:
    if any(point.site == "ln_final" for edit in active_edits(backend) for point in edit.points):
        return [warn("An intervention edits the final norm's output, but the layers are read through the intact norm.")]
    return []
