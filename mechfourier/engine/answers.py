"""Problems as a dataset: whether a model answers them rightly, under any number of conditions."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, partial

import torch
from torch import Tensor

from mechfourier.core.edit import Condition
from mechfourier.core.errors import InputError, warn
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.data.tokenizing import operand_positions, tokenize_for
from mechfourier.engine.batch import Name
from mechfourier.engine.dataset import Measures, Observer
from mechfourier.engine.logits import loss_and_top
from mechfourier.engine.prompts import PromptBatch, Prompts
from mechfourier.models.backends import Backend
from mechfourier.models.record import circle_for, settled

COMPETENT = 0.5
"""Below this accuracy, a model is told that it cannot do the task."""
_FEWEST_TO_TELL = 8


class ProblemSet(Prompts):
    """Problems, tokenized for one model in one spelling.

    An answer of one token is right if it is the top token of the whole vocabulary. A longer one is decoded greedily
    until the number ends. Its measures include each problem's `predicted` number, or NaN, and the tokens `written`.

    Args:
        numbers: By default, the number space of the active filters.
        decode: Decode every answer, as is done anyway for a tokenizer that writes digit by digit.

    Attributes:
        prompts: The text that was tokenized.
        answer_ids: The tokens that should follow each prompt.
        targets: The number that those spell.
    """

    objective = "answer"
    _columns = (*Prompts._columns, "prompts", "answer_ids", "targets")

    def __init__(self, backend: Backend, problems: Problems, numbers: Numbers = None, *, decode: bool = False) -> None:
        backend.require_head("Answering problems", "causal")
        found = tokenize_for(problems, backend.model, settled(backend, circle_for(backend, problems, numbers)))
        super().__init__(
            backend, found.rows, cache(partial(operand_positions, problems, found, backend.model.tokenizer))
        )
        self.spelling, self.prompts, self.answer_ids = found.spelling, found.prompts, found.answers
        self.targets, self.notes = list(problems.targets), found.notes + _constant_notes(problems.targets)
        self._whole_numbers = problems.digit is None and not found.spelling.ids
        if decode and not self._whole_numbers:
            raise InputError("decode=True reads on until a number ends, but these problems ask for a single token.")
        self._always_decode = self._whole_numbers and (decode or found.spelling.by_digit)
        self._number_of, self._first_sign = cache(self._read), cache(problems._first_sign)

    def check_numbers(self, spelling: Spelling | None) -> None:
        if spelling is not None and spelling.ids and not spelling.given and self._first_sign() in spelling.values:
            raise InputError(
                f"A filter takes all {len(spelling.values)} logits as the circle, but the token {self._first_sign()} "
                f"is in every prompt and is never an answer. Give the filter numbers={self._first_sign()}."
            )

    def fingerprint(self) -> object:
        return super().fingerprint(), self.answer_ids

    def values_of(self, tokens: Tensor) -> Tensor:
        """The number that each token is, or NaN."""
        return torch.tensor([self._number_of((token,)) for token in tokens.tolist()], dtype=torch.float64)

    def text_of(self, ids: list[int]) -> str:
        return " ".join(map(str, ids)) if self.spelling.ids else self.backend.tokenizer.decode(ids)

    def score(
        self, batch: PromptBatch, conditions: Mapping[Name, Condition], observe: Observer | None = None
    ) -> Iterator[tuple[Name, Measures]]:
        answers = [self.answer_ids[row] for row in batch.rows]
        decoded = [self._always_decode or len(answer) > 1 for answer in answers]
        # An answer that is decoded is fed whole, since what follows its last token says whether the number has ended.
        fed = [ids[: self._room(row)] if on else [] for ids, row, on in zip(answers, batch.rows, decoded, strict=True)]
        counts = torch.tensor([1 + len(ids) for ids in fed])
        firsts, owners = counts.cumsum(0) - counts, torch.arange(len(fed)).repeat_interleave(counts)
        due = torch.tensor([t for ids, own in zip(answers, fed, strict=True) for t in [*ids, -1][: 1 + len(own)]])
        targets = torch.tensor([self.targets[row] for row in batch.rows], dtype=torch.float64)
        ones = torch.ones(len(fed), dtype=torch.float64)
        for name, reading in batch.followed_by(fed).run_each(conditions):
            by_token, top = (x.cpu() for x in loss_and_top(reading.logits, due.clamp(min=0)))
            loss = torch.zeros_like(ones).index_add(0, owners[due >= 0], by_token[due >= 0].double())
            written = [[token] for token in top[firsts].tolist()]
            if any(decoded):
                guesses = [part.tolist() for part in top.split(counts.tolist())]
                written = self._decode(batch, conditions[name], fed, guesses, decoded)
            predicted = torch.tensor([self._number_of(tuple(ids)) for ids in written], dtype=torch.float64)
            correct = torch.where(torch.tensor(decoded), predicted == targets, top[firsts] == due[firsts])
            measures: Measures = {"loss": loss, "count": ones, "hits": correct.double(), "trials": ones}
            measures |= {"predicted": predicted, "written": written}
            yield name, measures | (observe(batch, reading.logits[firsts]) if observe else {})

    def _room(self, row: int) -> int:
        """How many tokens fit after a prompt."""
        return self.backend.context - len(self.rows[row])

    def _read(self, ids: tuple[int, ...]) -> float:
        return float(ids[0]) if self.spelling.ids else read_number(self.text_of(list(ids)), self.spelling)

    def _is_unfinished(self, row: int, ids: list[int]) -> bool:
        """Whether a number may go on, and has no more digits yet than it would take to be wrong."""
        most = min(len(str(self.targets[row])) + 2, self._room(row) + 1)
        return len(ids) < most and re.fullmatch(r" ?-?[0-9]*", self.text_of(ids)) is not None

    def _decode(
        self,
        batch: PromptBatch,
        condition: Condition,
        fed: list[list[int]],
        guesses: list[list[int]],
        wanted: list[bool],
    ) -> list[list[int]]:
        """What greedy decoding writes. `guesses` are the top tokens before and after each token that was `fed`."""
        written = [tops[:1] for tops in guesses]

        def goes_on(place: int) -> bool:
            return wanted[place] and self._is_unfinished(batch.rows[place], written[place])

        while True:
            for place, ids in enumerate(written):  # The guesses hold for as long as it writes what was fed.
                while goes_on(place) and ids == fed[place][: len(ids)]:
                    ids.append(guesses[place][len(ids)])
            fed = [list(ids) if goes_on(place) else [] for place, ids in enumerate(written)]
            if not any(fed):
                return written
            top = batch.followed_by(fed).run(condition).logits.argmax(-1).cpu()
            guesses = [part.tolist() for part in top.split([1 + len(ids) for ids in fed])]


def read_number(text: str, spelling: Spelling) -> float:
    """The number that some generated text starts with, or NaN."""
    if spelling.words:
        names = [word.strip() for word in spelling.words]
        return names.index(text.strip()) if text.strip() in names else math.nan
    found = re.match(r" ?(0|-?[1-9][0-9]{0,17})(?![0-9])", text)
    return float(found[1]) if found else math.nan


def _constant_notes(targets: list[int]) -> list[str]:
    """A hundreds digit that is nearly always 1, say, is got right with no arithmetic at all."""
    ((commonest, count),) = Counter(targets).most_common(1)
    if len(targets) < _FEWEST_TO_TELL or 2 * count <= len(targets):
        return []
    return [f"Always answering {commonest} would be right on {count / len(targets):.0%} of these problems."]


def competence_notes(backend: Backend, correct: Tensor) -> list[str]:
    """A warning for a result's notes if the model cannot do the task, for an analysis that scores logits itself.

    Args:
        backend: The study's `parts`.
        correct: Whether each answer is right.
    """
    if (accuracy := float(correct.float().mean())) >= COMPETENT:
        return []
    return [
        warn(
            f"{backend.name} cannot do this task: its accuracy is {accuracy:.1%}. "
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
