"""Problems as a dataset: whether a model answers them rightly, under any number of conditions."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import Condition
from mechfourier.core.errors import InputError, warn
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers, Spelling
from mechfourier.data.tokenizing import Joined, decoded, span_tokens, tokenize_for
from mechfourier.data.written import number_goes_on, read_number, read_words, words_go_on
from mechfourier.engine.batch import Name, Reading
from mechfourier.engine.dataset import Measures, Observer
from mechfourier.engine.logits import chunks, loss_and_top, top_tokens
from mechfourier.engine.prompts import PromptBatch, Prompts
from mechfourier.models.backends import Backend
from mechfourier.models.record import circle_for, settled

COMPETENT = 0.5
"""Below this accuracy, a model is told that it cannot do the task."""
_FEWEST_TO_TELL = 8
_KEPT_TEXTS = 2**16
_SPARE_TOKENS = 8
"""What has not ended this many tokens after the right answer would have is no answer."""


class ProblemSet(Prompts):
    """Problems, tokenized for one model in one spelling.

    Where every answer is one token, it is right if it is the top token of the whole vocabulary. Otherwise all are
    decoded greedily, from the prompt as it was written until the number or the word ends. The measures include the
    tokens `written` for each problem, the answer `given` in them, and that as a `predicted` number, or NaN.

    Args:
        numbers: By default, the number space of the active filters.
        decode: Decode the answers even if each is one token.

    Attributes:
        prompts: The text of each row.
        answers: What each row is scored against.
        answer_ids: The tokens that should follow it.
        decodes: Whether the answers are decoded.
    """

    objective = "answer"
    _columns = (*Prompts._columns, "prompts", "answers", "answer_ids", "_carried")

    def __init__(self, backend: Backend, problems: Problems, numbers: Numbers = None, *, decode: bool = False) -> None:
        backend.require_head("Answering problems", "causal")
        found = tokenize_for(problems, backend.model, settled(backend, circle_for(backend, problems, numbers)))
        joined, spelling = [each.past_gap() for each in found.joined], found.spelling
        spans = cache(partial(span_tokens, problems, found, backend.model.tokenizer))
        super().__init__(backend, [each.prompt for each in joined], spans)
        self.gaps, self._carried = [each.gap for each in found.joined], [each.carried for each in found.joined]
        self.prompts, self.answer_ids = [each.text for each in joined], [each.answer for each in joined]
        self.spelling, self.answers, self._problems = spelling, list(problems.targets), problems
        self.notes = found.notes + _gap_notes(found.joined) + _constant_notes(self.answers)
        if decode and (problems.digit is not None or spelling.ids):
            raise InputError("decode=True reads on until a number ends, but these problems ask for a single token.")
        in_digits = spelling.by_digit and problems.are_numbers and problems.digit is None
        self.decodes = decode or in_digits or any(len(answer) > 1 for answer in found.answers)
        is_one_of_its_tokens = spelling.given or problems.digit is not None
        self._wants_its_token = is_one_of_its_tokens and not self.decodes
        self._first_sign = cache(problems._first_sign)
        self._text_of = lru_cache(_KEPT_TEXTS)(partial(_text_of, None if spelling.ids else backend.tokenizer))

    @property
    def has_numbers(self) -> bool:
        """Whether the answers are numbers, or words of the number space."""
        return self._problems.are_numbers or set(self.answers) <= set(self.spelling.words)

    @property
    def targets(self) -> list[int]:
        """Each answer as a number."""
        if not self.has_numbers:
            raise InputError(
                f"This needs answers that are whole numbers, but these are such as {self.answers[0]!r}. "
                "For words of one token each, list them all in numbers=."
            )
        return self.answers if self._problems.are_numbers else [self.spelling.words.index(a) for a in self.answers]

    def with_prompts_of(self, others: Problems) -> "ProblemSet":
        """Other problems, written and cut as if they had these ones' answers."""
        if others.digit is None and (others.tokens is None) == (self._problems.tokens is None):
            others = others._with(answers=self._problems.answers)
        is_spelled = others.tokens is not None or not self.spelling.ids
        return ProblemSet(self.backend, others, self.spelling if is_spelled else None)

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
        return torch.tensor(
            [self._number_in(self._text_of((token,))) for token in tokens.tolist()], dtype=torch.float64
        )

    def text_of(self, ids: Sequence[int]) -> str:
        return self._text_of(tuple(ids))

    def score(
        self, batch: PromptBatch, conditions: Mapping[Name, Condition], observe: Observer | None = None
    ) -> Iterator[tuple[Name, Measures]]:
        answers = [self._due(row) for row in batch.rows]
        # An answer that is decoded is fed whole, since what follows its last token says whether it has ended.
        fed = [ids[: self._room(row)] if self.decodes else [] for ids, row in zip(answers, batch.rows, strict=True)]
        counts = torch.tensor([1 + len(ids) for ids in fed])
        owners = torch.arange(len(fed)).repeat_interleave(counts)
        firsts = counts.cumsum(0) - counts + torch.tensor([self.gaps[row] for row in batch.rows])
        due = torch.tensor([t for ids, own in zip(answers, fed, strict=True) for t in [*ids, -1][: 1 + len(own)]])
        ones = torch.ones(len(fed), dtype=torch.float64)
        for name, reading in batch.followed_by(fed).run_each(conditions):
            by_token, top, logits = self._read(reading, due.clamp(min=0), firsts if observe else firsts[:0])
            if observe and not conditions[name]:
                batch.intact = logits
            loss = torch.zeros_like(ones).index_add(0, owners[due >= 0], by_token[due >= 0].double())
            written = self._decode(batch, conditions[name], fed, top)
            given, predicted, right = zip(*map(self._judged, batch.rows, written), strict=True)
            respelled = list(map(self._is_respelled, batch.rows, written, given))
            measures: Measures = {"loss": loss, "count": ones, "hits": ones.new_tensor(right), "trials": ones}
            measures |= {"predicted": ones.new_tensor(predicted), "given": list(given), "written": written}
            measures["respelled"] = torch.tensor(respelled)
            yield name, measures | (observe(batch, logits) if observe else {})

    def _read(self, reading: Reading, due: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each position's loss and top token, and the logits of those that are `kept`."""
        found = []
        for part in chunks(len(due), self.backend.n_logits):
            logits, own = reading.output[part], kept[(part.start <= kept) & (kept < part.stop)] - part.start
            found.append((*loss_and_top(logits, due[part]), logits[own]))
        loss, top, logits = map(torch.cat, zip(*found, strict=True))
        return loss.cpu(), top.cpu(), logits

    def _due(self, row: int) -> list[int]:
        """All that the model should write after a prompt."""
        return self.rows[row][len(self.rows[row]) - self.gaps[row] :] + self.answer_ids[row]

    def _room(self, row: int) -> int:
        """How many tokens fit after a prompt."""
        return self.backend.context - len(self.rows[row]) + self.gaps[row]

    def _decode(self, batch: PromptBatch, condition: Condition, fed: list[list[int]], top: Tensor) -> list[list[int]]:
        """What greedy decoding writes. `top` holds the top tokens before and after each token that was `fed`."""
        if not self.decodes:
            return top[:, None].tolist()
        written: list[list[int]] = [[] for _ in fed]
        while True:
            guesses = top.split([1 + len(ids) for ids in fed])
            for row, ids, own, guess in zip(batch.rows, written, fed, guesses, strict=True):
                while self._goes_on(row, ids) and ids == own[: len(ids)]:  # The guesses hold while it writes those.
                    ids.append(int(guess[len(ids)]))
            fed = [list(ids) if self._goes_on(row, ids) else [] for row, ids in zip(batch.rows, written, strict=True)]
            if not any(fed):
                return written
            output = batch.followed_by(fed).run(condition).output
            top = torch.cat([top_tokens(output[part]) for part in chunks(len(output), self.backend.n_logits)]).cpu()

    def _goes_on(self, row: int, ids: list[int]) -> bool:
        if len(ids) > self._room(row) or self._is_endless(row, ids):
            return False
        return not ids or self._is_unfinished(row, ids)

    def _is_endless(self, row: int, ids: list[int]) -> bool:
        return len(ids) > len(self.answer_ids[row]) + _SPARE_TOKENS and self._is_unfinished(row, ids)

    def _is_unfinished(self, row: int, ids: list[int]) -> bool:
        if self.spelling.ids:
            return len(ids) < len(self.answer_ids[row])
        if self._text_of(tuple(ids)).endswith("\N{REPLACEMENT CHARACTER}"):  # Some of a character's bytes.
            return True
        text, answer = self._new_text(row, ids), self.answers[row]
        if isinstance(answer, str):
            return words_go_on(text, answer)
        return not self.spelling.words and number_goes_on(text)

    def _new_text(self, row: int, ids: list[int]) -> str:
        """What some tokens add to the prompt as it was written."""
        if self.spelling.ids:
            return self.text_of(ids)
        text, carried = self._text_after(self.prompt(row)[-1], tuple(ids)), self._carried[row]
        return "" if carried.startswith(text) else text.removeprefix(carried)

    def _text_after(self, token: int, ids: tuple[int, ...]) -> str:
        """Many tokenizers drop the space that a text starts with, so the tokens are decoded after another."""
        before, both = self._text_of((token,)), self._text_of((token, *ids))
        return both[len(before) :] if both.startswith(before) else self._text_of(ids)

    def _judged(self, row: int, ids: list[int]) -> tuple[Any, float, bool]:
        """The answer that was given, that as a number, and whether it is right."""
        text, answer, is_due = self._new_text(row, ids), self.answers[row], ids == self.answer_ids[row]
        if isinstance(answer, tuple):
            return ids, math.nan, is_due
        if isinstance(answer, str):
            words = read_words(text, answer) if self.decodes else text
            number = self._number_in(words) if self.spelling.words else math.nan
            return words, number, words == answer if self.decodes else is_due
        number = math.nan if self._is_endless(row, ids) else self._number_in(text)
        given = None if math.isnan(number) else int(number) if number.is_integer() else number
        # The other spelling of a number is that number, unless the user listed the tokens that count.
        return given, number, is_due if self._wants_its_token else number == answer

    def _is_respelled(self, row: int, ids: list[int], given: Any) -> bool:
        due = self._due(row)
        return given == self.answers[row] and ids[: len(due)] != due

    def _number_in(self, text: str) -> float:
        if not self.spelling.words:
            return read_number(text)
        names = [word.strip() for word in self.spelling.words]
        return float(names.index(text.strip())) if text.strip() in names else math.nan


def _text_of(tokenizer: Any, ids: Sequence[int]) -> str:
    return " ".join(map(str, ids)) if tokenizer is None else decoded(tokenizer, ids)


def _gap_notes(joined: list[Joined]) -> list[str]:
    if (spaced := next((each for each in joined if each.gap_text == " "), None)) is None:
        return []
    return [
        "The space before an answer is a token here, which a model that is scored has to write. Where the next token "
        f"is read, prompts end with it: {spaced.past_gap().text[-60:]!r}."
    ]


def _constant_notes(answers: list[Any]) -> list[str]:
    """A hundreds digit that is nearly always 1, say, is got right with no arithmetic at all."""
    ((commonest, count),) = Counter(answers).most_common(1)
    if len(answers) < _FEWEST_TO_TELL or 2 * count <= len(answers):
        return []
    return [f"Always answering {commonest!r} would be right on {count / len(answers):.0%} of these problems."]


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
            "leading space. The loss, the lens and the filters are for the tokens of this one. To use the other, list "
            'its tokens: numbers=[f" {n}" for n in range(360)], for example.'
        )
    ]
