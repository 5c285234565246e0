"""Which problems an analysis of the next token can read, and whether the model gets them right."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mechfourier.core.errors import InputError, warn
from mechfourier.study import Batch, Study, Tally

_MOST_JUDGED = 512


class Reading(NamedTuple):
    """A total over some problems, the accuracy of the top token on those that were `judged`, and its warnings."""

    total: Tally
    accuracy: float
    judged: int
    notes: list[str]


def one_token_answers(study: Study) -> tuple[Study, list[str]]:
    """The problems whose answer is their next token, and the notes on them."""
    answers = study.answer_ids
    if getattr(study.data, "tokens", None) and not study.numbers.ids:
        raise InputError("These problems are token ids, but this model's numbers are text. Give prompts as text.")
    kept = [row for row, answer in enumerate(answers) if len(answer) == 1]
    if len(kept) == len(study):
        return study, study.notes
    row = next(row for row, answer in enumerate(answers) if len(answer) > 1)
    pieces = [study.parts.tokenizer.decode([token]) for token in answers[row]]
    reason = (
        f"answer is several tokens: {study.answers[row]} is written as {pieces}. Read one digit with "
        "mf.fourier.digit_lens or problems.at_digit, or the hidden state with mf.fourier.operand_spectrum."
    )
    if not kept:
        raise InputError(f"No problem can be read, because every {reason}")
    left_out = f"{len(study) - len(kept):,} of {len(study):,} problems are left out"
    return study.take(kept), [*study.notes, warn(f"{left_out}, as their {reason}")]


def read_and_judge(study: Study, work: Callable[[Batch], Tally], **options: Any) -> Reading:
    """`Study.total`, with the top token of an evenly spaced sample. The unembedding is too costly for all."""
    judged = torch.arange(len(study)) % math.ceil(len(study) / _MOST_JUDGED) == 0

    def with_top_tokens(batch: Batch) -> Tally:
        tally, own = work(batch), judged[batch.rows]
        tally.rows["top"] = torch.full([len(own)], -1).masked_scatter(own, batch.logits.argmax(-1).cpu())
        return tally

    total = study.total(with_top_tokens, logits=judged, **options)
    sample, top = study.take(judged.nonzero()[:, 0]), total.rows["top"][judged]
    correct = top == torch.tensor(sample.answer_ids)[:, 0]
    return Reading(total, int(correct.sum()) / len(top), len(top), sample.notes_on(top))
