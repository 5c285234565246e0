"""Which problems an analysis of the next token can read."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError, warn
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.batch import Reading
from mechfourier.engine.legacy import prepare
from mechfourier.engine.prompts import PromptBatch
from mechfourier.models.backends import Backend
from mechfourier.models.record import active_edits

_MOST_JUDGED = 512


@dataclass(frozen=True)
class Selection:
    """Prompts whose answer is their next token.

    Attributes:
        origin: For each prompt, its row among the problems that were given.
        example: The first prompt, as the model sees it.
    """

    prompts: list[list[int]]
    answer_ids: Tensor
    answers: Tensor
    origin: list[int]
    example: str
    notes: list[str]

    @cached_property
    def judged(self) -> Tensor:
        """An evenly spaced sample, enough to tell whether the model can do the task. The unembedding is costly."""
        return torch.arange(len(self.prompts)) % math.ceil(len(self.prompts) / _MOST_JUDGED) == 0

    def read(self, batch: PromptBatch, points: tuple[Point, ...]) -> tuple[Reading, Tensor]:
        """A batch's activations, and each prompt's top token, or -1 if it is not judged."""
        judged = self.judged[batch.rows]
        reading = batch.run(points=points, logits=judged)
        return reading, torch.full([len(judged)], -1).masked_scatter(judged, reading.logits.argmax(-1).cpu())

    def correct(self, top: Tensor) -> Tensor:
        """For each judged prompt, whether its top token is its answer."""
        return (top == self.answer_ids)[self.judged]


def one_token_answers(backend: Backend, problems: Problems, numbers: Numbers) -> Selection:
    found = prepare(backend, problems, numbers)
    kept = [row for row, answer in enumerate(found.answer_ids) if len(answer) == 1]
    notes = readout_notes(backend) + found.notes
    if len(kept) < len(problems):
        row = next(row for row, answer in enumerate(found.answer_ids) if len(answer) > 1)
        pieces = [backend.tokenizer.decode([token]) for token in found.answer_ids[row]]
        reason = (
            f"answer is several tokens: {problems.answers[row]} is written as {pieces}. "
            "mf.fourier.digit_lens and mf.fourier.operand_spectrum need no single-token numbers."
        )
        if not kept:
            raise InputError(f"No problem can be read, because every {reason}")
        notes.append(
            warn(f"{len(problems) - len(kept):,} of {len(problems):,} problems are left out, as their {reason}")
        )
    return Selection(
        [found.rows[row] for row in kept],
        torch.tensor([found.answer_ids[row][0] for row in kept]),
        torch.tensor([problems.targets[row] for row in kept]),
        kept,
        found.prompts[kept[0]],
        notes,
    )


def readout_notes(backend: Backend) -> list[str]:
    if any(point.site == "ln_final" for edit in active_edits(backend) for point in edit.points):
        return [warn("An intervention edits the final norm's output, but the layers are read through the intact norm.")]
    return []
