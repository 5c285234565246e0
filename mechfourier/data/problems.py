"""Prompts with their answers."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from reprlib import repr as brief
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechfourier.core.errors import InputError, check_choice, check_count, warn
from mechfourier.data.operands import in_prompt, in_template
from mechfourier.data.problem_checks import as_answer, as_column, as_pair, checked_answers, named_spans
from mechfourier.data.spelling import Numbers
from mechfourier.data.token_rows import as_ids
from mechfourier.data.tokenizing import Answer, pad, tokenize_for

_COLUMNS = ("prompts", "answers", "origins", "tokens", "operands", "_templates", "_spans")


@dataclass(frozen=True)
class Batch:
    """Problems as padded tensors.

    Attributes:
        tokens: The prompts' token ids.
        attention_mask: 1 on real tokens, 0 on padding.
        answer_ids: Each answer's token, or -1 where the answer is several tokens.
        answer_tokens: Each answer's tokens, however many.
        prompts: The text of `tokens`, with examples and chat markup. Where the space before an answer is a token of
            its own, they end with it, so that the next token is the answer's.
    """

    tokens: Int[Tensor, "batch pos"]
    attention_mask: Int[Tensor, "batch pos"]
    answer_ids: Int[Tensor, " batch"]
    answer_tokens: list[list[int]]
    prompts: list[str]


@dataclass(frozen=True, init=False, repr=False)
class Problems:
    """Prompts and their answers. Supports `len`, slices, lists of indices and iteration.

    A prompt and its answer are tokenized as one text, as a model meets them in training.

    Args:
        spans: Names for parts of the prompts, to use as `positions=`, such as `{"subject": ["Ann", "Bob"]}`. Each
            prompt's is a piece of its text that it holds once, or a `(start, stop)` in characters.

    Attributes:
        prompts: The questions.
        answers: For each prompt a whole number, which is written in the model's own spelling. Or for each a text of
            any length, which follows the prompt just as it is given: " Ann", with its space.
        examples: Solved problems that come before every prompt, written in the model's own spelling of numbers.
        chat_reply: If set, prompts go through the tokenizer's chat template, and the model's turn starts with this.
        chat_options: What that template is given, such as `enable_thinking=False`.
        origins: Where each problem stands in its file, for messages.
        operands: Each problem's `(a, b)`, or None. The positions "a" and "b" need them.
        digit: The place of the one digit that is asked for, which `at_digit` sets.
        tokens: Each prompt's token ids, which `from_tokens` sets.
    """

    prompts: list[str]
    answers: list[Answer]
    examples: tuple[tuple[str, Answer], ...]
    chat_reply: str | None
    chat_options: dict[str, Any]
    origins: list[str] = field(compare=False)
    digit: int | None
    tokens: list[list[int]] | None

    def __init__(
        self,
        prompts: Iterable[str],
        answers: Iterable[Any],
        *,
        examples: Iterable[tuple[str, Answer]] = (),
        chat_reply: str | None = None,
        chat_options: Mapping[str, Any] | None = None,
        origins: Iterable[str] = (),
        operands: Iterable[Sequence[int]] | None = None,
        spans: Mapping[str, Iterable[Any]] | None = None,
        digit: int | None = None,
        tokens: list[list[int]] | None = None,
    ) -> None:
        if any(isinstance(given, str) or not isinstance(given, Iterable) for given in (prompts, answers)):
            raise InputError("Problems takes a list of prompts and a list of answers, even for one problem.")
        prompts = list(prompts)
        answers = checked_answers(list(answers), are_ids=tokens is not None)
        pairs = None if operands is None else [as_pair(pair, row) for row, pair in enumerate(operands)]
        for name, column in (("answers", answers), ("pairs of operands", pairs), ("rows of tokens", tokens)):
            if column is not None and len(column) != len(prompts):
                raise InputError(f"There are {len(prompts)} prompts but {len(column)} {name}. Give one for each.")
        for row, prompt in enumerate(prompts):
            if not isinstance(prompt, str) or not prompt.strip():
                raise InputError(f"Problem {row} has the prompt {brief(prompt)}. A prompt must be text, and not empty.")
        vars(self).update(
            prompts=prompts,
            answers=answers,
            examples=tuple((question, as_answer(answer, row)) for row, (question, answer) in enumerate(examples)),
            chat_reply=chat_reply,
            chat_options=dict(chat_options or {}),
            origins=list(origins),
            operands=pairs,
            digit=digit,
            tokens=tokens,
            _templates=None,
            _spans=named_spans(spans, prompts if tokens is None else tokens) if spans else None,
            _operand_positions=None,
        )

    # Not fields, so that `dataclasses.replace` with other prompts forgets them and they never go stale.
    @property
    def operands(self) -> list[tuple[int, int]] | None:
        return vars(self)["operands"]

    @property
    def are_numbers(self) -> bool:
        """Whether the answers are whole numbers, or single token ids."""
        return all(isinstance(answer, int) for answer in self.answers[:1])

    @classmethod
    def from_tokens(
        cls,
        tokens: Any,
        answers: Any,
        *,
        operand_positions: tuple[int, int] | None = None,
        spans: Mapping[str, Iterable[Any]] | None = None,
    ) -> "Problems":
        """Problems as token ids, which need no tokenizer. The answers and predictions are ids too.

        Args:
            tokens: A `[problem, position]` tensor, or a list of ids for each problem.
            answers: The id that should come next in each, or a list of ids for each.
            operand_positions: Where `a` and `b` stand in every row, such as `(0, 1)`.
            spans: Names for parts of the rows, each with a `(start, stop)` for every row.
        """
        rows = [as_ids(ids, f"Row {row} of tokens") for row, ids in enumerate(as_column("tokens", tokens))]
        operands = None
        if operand_positions is not None:
            first, second = as_pair(operand_positions, 0)
            if not all(0 <= place < len(ids) for place in (first, second) for ids in rows):
                raise InputError(f"operand_positions={operand_positions} must lie inside every row of tokens.")
            operands, operand_positions = [(ids[first], ids[second]) for ids in rows], (first, second)
        problems = cls(
            [" ".join(map(str, ids)) for ids in rows],
            as_column("answers", answers),
            tokens=rows,
            operands=operands,
            spans=spans,
        )
        return problems._with(_operand_positions=operand_positions)

    @classmethod
    def _phrased(cls, templates: list[str], facts: Sequence[tuple[int, int, int]]) -> "Problems":
        """Each `(a, b, answer)` in its own template, which then says exactly where the operands stand."""
        prompts = [template.format(a=a, b=b) for template, (a, b, _) in zip(templates, facts, strict=True)]
        problems = cls(prompts, [answer for _, _, answer in facts])
        return problems._with(operands=[(a, b) for a, b, _ in facts], _templates=templates)

    def _with(self, **changes: Any) -> "Problems":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def __len__(self) -> int:
        return len(self.prompts)

    def __iter__(self) -> Iterator[tuple[str, Answer]]:
        return zip(self.prompts, self.answers, strict=True)

    def __getitem__(self, index: Any) -> "Problems":
        rows: Sequence[int]
        if isinstance(index, slice):
            rows = range(len(self))[index]
        else:
            chosen = np.asarray(index.tolist() if hasattr(index, "tolist") else index)
            rows = np.arange(len(self))[chosen if chosen.size else chosen.astype(int)].flatten().tolist()
        columns = {name: vars(self)[name] for name in _COLUMNS if vars(self)[name]}
        return self._with(**{name: [values[row] for row in rows] for name, values in columns.items()})

    def __repr__(self) -> str:
        parts = [f"{len(self):,}"]
        if self.examples:
            parts.append(f"{len(self.examples)}-shot")
        if self.digit is not None:
            parts.append(f"at digit {self.digit}")
        if self.prompts:
            parts.append(f"such as {self.prompts[0][:200]!r} → {self.answers[0]!r}")
        return f"Problems({', '.join(parts)})"

    @property
    def targets(self) -> list[Answer]:
        """What each prediction is scored against: the answer, or after `at_digit` that one digit of it."""
        if self.digit is None:
            return self.answers
        return [abs(answer) // 10**self.digit % 10 for answer in self.answers]

    def span(self, name: str) -> list[tuple[int, int]]:
        """Where something stands in each prompt, as `(start, stop)` in characters, or in tokens if those were given.

        Args:
            name: "a", "b", or one of `spans=`.
        """
        return [(own.start, own.stop) for own in (self._span(name, row) for row in range(len(self)))]

    def with_examples(self, examples: "Problems") -> "Problems":
        """The same problems, each preceded by some solved examples.

        Args:
            examples: The problems to show with their answers. They replace any examples that were there.
        """
        solved = tuple(examples)
        if solved:
            self._require_text("with_examples")
        return self._with(examples=solved)

    def as_chat(self, *, reply: str = "Answer:", **options: Any) -> "Problems":
        """The same problems for an instruction-tuned model, put through its tokenizer's chat template.

        Args:
            reply: The text with which the model's turn starts. The answer comes next.
            **options: The template's own, such as `enable_thinking=False`.
        """
        self._require_text("as_chat")
        return self._with(chat_reply=reply, chat_options=options)

    def at_digit(self, place: int) -> "Problems":
        """The same problems, asking for one digit: each prompt goes on with its answer's higher digits.

        `answers` stay whole, and scores and predictions concern the digit. Problems whose answer is too short to have
        it are left out, with a warning. A tokenizer that would merge the digit with its neighbours is refused when the
        problems are run.

        Args:
            place: The digit to ask for: 0 is the units, 1 the tens, and so on.
        """
        check_count("place", place, 0)
        self._require_text("at_digit")
        if not self.are_numbers:
            raise InputError("at_digit needs answers that are whole numbers, but these are text.")
        kept = [row for row, answer in enumerate(self.answers) if len(str(abs(answer))) > place]
        if not kept:
            raise InputError(f"No answer has a digit in place {place}.")
        if len(kept) < len(self):
            warn(f"{len(self) - len(kept):,} answers are too short to have a digit in place {place}, and are left out.")
        return self[kept]._with(digit=int(place))

    def encode(self, model: Any, *, numbers: Numbers = None, padding_side: Literal["left", "right"] = "right") -> Batch:
        """The problems' tokens, up to the one that predicts the answer, as a padded `Batch` on the model's device.

        Args:
            model: A TransformerLens model.
            numbers: The number space whose spelling the prompts and answers use. Give it if you give it to the
                analysis.
            padding_side: The side of a short prompt on which the padding goes: "left" or "right".
        """
        check_choice("padding_side", padding_side, ("left", "right"))
        if not hasattr(model, "hook_dict"):
            raise InputError(f"Expected a TransformerLens model, but got {type(model).__name__}. Use mf.load(...).")
        joined = [each.past_gap() for each in tokenize_for(self, model, numbers).joined]
        tokens, mask = pad([each.prompt for each in joined], _padding_id(model), padding_side)
        answers, device = [each.answer for each in joined], next(model.parameters()).device
        answer_ids = torch.tensor([ids[0] if len(ids) == 1 else -1 for ids in answers], device=device)
        return Batch(tokens.to(device), mask.to(device), answer_ids, answers, [each.text for each in joined])

    def _first_sign(self) -> int | None:
        """The least token, such as "=", that stands at one place in every row and is above all other ids and answers.

        Where the operands' places are unknown, two others must vary, or an operand could be taken for such a sign.
        """
        if not self.tokens or not self.are_numbers or len({len(row) for row in self.tokens}) > 1:
            return None
        columns, operands = [set(column) for column in zip(*self.tokens, strict=True)], vars(self)["_operand_positions"]
        varying = [place for place, column in enumerate(columns) if len(column) > 1 or place in (operands or ())]
        largest = max([*self.answers, *(max(columns[place]) for place in varying)])
        signs = [max(column) for column in columns if max(column) > largest]
        return min(signs) if signs and len(varying) >= 2 else None

    def _where(self, row: int) -> str:
        return self.origins[row] if self.origins else f"The problem in row {row}, counting from 0,"

    def _span(self, name: str, row: int) -> range:
        """The characters of an operand or another span in one prompt, or its tokens if those were given."""
        named = vars(self)["_spans"][row] if vars(self)["_spans"] else {}
        if name in named:
            return named[name]
        if name not in ("a", "b"):
            raise InputError(
                f"positions= holds {name!r}, which is not known. Give 'last', 'all', 'a', 'b', indices, or the name "
                f"of one of the problems' spans= ({', '.join(map(repr, named)) or 'these have none'})."
            )
        if self.operands is None:
            raise InputError(
                "The positions 'a' and 'b' need problems that know their operands. Use a task such as mf.addition(), "
                "a file with columns a and b, operands= in mf.Problems, or operand_positions= in from_tokens."
            )
        if (positions := vars(self)["_operand_positions"]) is not None:
            place = positions["ab".index(name)]
            return range(place, place + 1)
        if templates := vars(self)["_templates"]:
            return in_template(templates[row], *self.operands[row])[name]
        return in_prompt(self.prompts[row], *self.operands[row], where=self._where(row))[name]

    def _require_text(self, method: str) -> None:
        if self.tokens is not None:
            raise InputError(f"{method} needs prompts that are text, but these problems are token ids.")


def _padding_id(model: Any) -> int:
    """The tokenizer's padding token, unless it was added without resizing the model."""
    token = getattr(model.tokenizer, "pad_token_id", None) or 0
    return token if token < model.cfg.d_vocab else 0
