"""Prompts with whole-number answers."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real
from reprlib import repr as brief
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechfourier.core.errors import InputError, check_choice, check_count, warn
from mechfourier.data.operands import OperandPlaces, in_prompt, in_template
from mechfourier.data.spelling import Numbers
from mechfourier.data.tokenizing import pad, tokenize_for

MAX_ANSWER = 2**53  # Tables hold predictions as floats, which are exact up to here.
_COLUMNS = ("prompts", "answers", "origins", "tokens", "operands", "_templates")


@dataclass(frozen=True)
class Batch:
    """Problems as padded tensors.

    Attributes:
        tokens: The prompts' token ids.
        attention_mask: 1 on real tokens, 0 on padding.
        answer_ids: Each answer's token, or -1 where the answer is several tokens.
        answer_tokens: Each answer's tokens, however many.
        prompts: The text that was tokenized, with examples, chat markup and any final space.
    """

    tokens: Int[Tensor, "batch pos"]
    attention_mask: Int[Tensor, "batch pos"]
    answer_ids: Int[Tensor, " batch"]
    answer_tokens: list[list[int]]
    prompts: list[str]


@dataclass(frozen=True, init=False, repr=False)
class Problems:
    """Prompts and their whole-number answers. Supports `len`, slices, lists of indices and iteration.

    Attributes:
        prompts: The questions.
        answers: One integer for each prompt.
        examples: Solved problems that come before every prompt, written in the model's own spelling of numbers.
        chat_reply: If set, prompts go through the tokenizer's chat template, and the model's turn starts with this.
        origins: Where each problem stands in its file, for messages.
        operands: Each problem's `(a, b)`, or None. The positions "a" and "b" need them.
        digit: The place of the one digit that is asked for, which `at_digit` sets.
        tokens: Each prompt's token ids, which `from_tokens` sets.
    """

    prompts: list[str]
    answers: list[int]
    examples: tuple[tuple[str, int], ...]
    chat_reply: str | None
    origins: list[str] = field(compare=False)
    digit: int | None
    tokens: list[list[int]] | None

    def __init__(
        self,
        prompts: Iterable[str],
        answers: Iterable[Any],
        *,
        examples: Iterable[tuple[str, int]] = (),
        chat_reply: str | None = None,
        origins: Iterable[str] = (),
        operands: Iterable[Sequence[int]] | None = None,
        digit: int | None = None,
        tokens: list[list[int]] | None = None,
    ) -> None:
        if isinstance(prompts, str) or not isinstance(prompts, Iterable) or not isinstance(answers, Iterable):
            raise InputError("Problems takes a list of prompts and a list of answers, even for one problem.")
        prompts = list(prompts)
        answers = [_whole("answer", answer, row) for row, answer in enumerate(answers)]
        pairs = None if operands is None else [_pair(pair, row) for row, pair in enumerate(operands)]
        for name, column in (("answers", answers), ("pairs of operands", pairs), ("rows of tokens", tokens)):
            if column is not None and len(column) != len(prompts):
                raise InputError(f"There are {len(prompts)} prompts but {len(column)} {name}. Give one for each.")
        for row, prompt in enumerate(prompts):
            if not isinstance(prompt, str) or not prompt.strip():
                raise InputError(f"Problem {row} has the prompt {brief(prompt)}. A prompt must be text, and not empty.")
        vars(self).update(
            prompts=prompts,
            answers=answers,
            examples=tuple(examples),
            chat_reply=chat_reply,
            origins=list(origins),
            operands=pairs,
            digit=digit,
            tokens=tokens,
            _templates=None,
            _operand_positions=None,
        )

    # Not fields, so that `dataclasses.replace` with other prompts forgets them and they never go stale.
    @property
    def operands(self) -> list[tuple[int, int]] | None:
        return vars(self)["operands"]

    @classmethod
    def from_tokens(cls, tokens: Any, answers: Any, *, operand_positions: tuple[int, int] | None = None) -> "Problems":
        """Problems for a model with no tokenizer: token ids go in, and the answers and predictions are ids too.

        Args:
            tokens: A `[problem, position]` tensor, or a list of ids for each problem.
            answers: The id that should come next in each.
            operand_positions: Where `a` and `b` stand in every row, such as `(0, 1)`.
        """
        rows = [_ids(ids, row) for row, ids in enumerate(_listed("tokens", tokens))]
        answers = _listed("answers", answers)
        if answers:
            _ids(answers, "answers")
        operands = None
        if operand_positions is not None:
            first, second = _pair(operand_positions, 0)
            if not all(0 <= place < len(ids) for place in (first, second) for ids in rows):
                raise InputError(f"operand_positions={operand_positions} must lie inside every row of tokens.")
            operands, operand_positions = [(ids[first], ids[second]) for ids in rows], (first, second)
        problems = cls([" ".join(map(str, ids)) for ids in rows], answers, tokens=rows, operands=operands)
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

    def __iter__(self) -> Iterator[tuple[str, int]]:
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
            parts.append(f"such as {self.prompts[0][:200]!r} → {self.answers[0]}")
        return f"Problems({', '.join(parts)})"

    @property
    def targets(self) -> list[int]:
        """What each prediction is scored against: the answer, or after `at_digit` that one digit of it."""
        if self.digit is None:
            return self.answers
        return [abs(answer) // 10**self.digit % 10 for answer in self.answers]

    def with_examples(self, examples: "Problems") -> "Problems":
        """The same problems, each preceded by some solved examples.

        Args:
            examples: The problems to show with their answers. They replace any examples that were there.
        """
        solved = tuple(examples)
        if solved:
            self._require_text("with_examples")
        return self._with(examples=solved)

    def as_chat(self, *, reply: str = "Answer:") -> "Problems":
        """The same problems for an instruction-tuned model, put through its tokenizer's chat template.

        Args:
            reply: The text with which the model's turn starts. The answer comes next.
        """
        self._require_text("as_chat")
        return self._with(chat_reply=reply)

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
        kept = [row for row, answer in enumerate(self.answers) if len(str(abs(answer))) > place]
        if not kept:
            raise InputError(f"No answer has a digit in place {place}.")
        if len(kept) < len(self):
            warn(f"{len(self) - len(kept):,} answers are too short to have a digit in place {place}, and are left out.")
        return self[kept]._with(digit=int(place))

    def encode(self, model: Any, *, numbers: Numbers = None, padding_side: Literal["left", "right"] = "right") -> Batch:
        """The tokens that mechfourier's own runs feed a model, as a padded `Batch` on the model's device.

        Args:
            model: A TransformerLens model.
            numbers: The number space whose spelling the prompts and answers use. Give it if you give it to the
                analysis.
            padding_side: The side of a short prompt on which the padding goes: "left" or "right".
        """
        check_choice("padding_side", padding_side, ("left", "right"))
        if not hasattr(model, "hook_dict"):
            raise InputError(f"Expected a TransformerLens model, but got {type(model).__name__}. Use mf.load(...).")
        found = tokenize_for(self, model, numbers)
        tokens, mask = pad(found.rows, _padding_id(model), padding_side)
        answer_ids = torch.tensor([ids[0] if len(ids) == 1 else -1 for ids in found.answers])
        device = next(model.parameters()).device
        return Batch(tokens.to(device), mask.to(device), answer_ids.to(device), found.answers, found.prompts)

    def _first_sign(self) -> int | None:
        """The least token, such as "=", that stands at one place in every row and is above all other ids and answers.

        Where the operands' places are unknown, two others must vary, or an operand could be taken for such a sign.
        """
        if not self.tokens or len({len(row) for row in self.tokens}) > 1:
            return None
        columns, operands = [set(column) for column in zip(*self.tokens, strict=True)], vars(self)["_operand_positions"]
        varying = [place for place, column in enumerate(columns) if len(column) > 1 or place in (operands or ())]
        largest = max([*self.answers, *(max(columns[place]) for place in varying)])
        signs = [max(column) for column in columns if max(column) > largest]
        return min(signs) if signs and len(varying) >= 2 else None

    def _where(self, row: int) -> str:
        return self.origins[row] if self.origins else f"The problem in row {row}, counting from 0,"

    def _operand_places(self, row: int) -> OperandPlaces:
        """Where each operand ends: at which character of the prompt, or at which of its given tokens."""
        if self.operands is None:
            raise InputError(
                "The positions 'a' and 'b' need problems that know their operands. Use a task such as mf.addition(), "
                "a file with columns a and b, operands= in mf.Problems, or operand_positions= in from_tokens."
            )
        if (positions := vars(self)["_operand_positions"]) is not None:
            return OperandPlaces(*positions)
        if templates := vars(self)["_templates"]:
            return in_template(templates[row], *self.operands[row])
        return in_prompt(self.prompts[row], *self.operands[row], where=self._where(row))

    def _require_text(self, method: str) -> None:
        if self.tokens is not None:
            raise InputError(f"{method} needs prompts that are text, but these problems are token ids.")


def _padding_id(model: Any) -> int:
    """The tokenizer's padding token, unless it was added without resizing the model."""
    token = getattr(model.tokenizer, "pad_token_id", None) or 0
    return token if token < model.cfg.d_vocab else 0


def _whole(name: str, given: Any, row: int) -> int:
    value = given.item() if hasattr(given, "item") and math.prod(given.shape) == 1 else given
    if isinstance(value, bool) or not isinstance(value, Real) or value % 1 != 0 or abs(value) > MAX_ANSWER:  # type: ignore[operator]
        raise InputError(f"Problem {row} has the {name} {brief(given)}. An {name} must be a whole number up to 2**53.")
    return int(value)  # type: ignore[call-overload]


def _pair(pair: Any, row: int) -> tuple[int, int]:
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise InputError(f"Problem {row} has the operands {brief(pair)}. Give a pair (a, b) for each problem.")
    return _whole("operand", pair[0], row), _whole("operand", pair[1], row)


def _listed(name: str, values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name}= takes one entry for each problem, not {brief(values)}.")
    return list(values)


def _ids(given: Any, row: int | str) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, Sequence) or not ids or not all(_is_id(token) for token in ids):
        name = row if isinstance(row, str) else f"Row {row} of tokens"
        raise InputError(f"{name} is {brief(ids)}, but must be a list of token ids: whole numbers from 0.")
    return [int(token) for token in ids]


def _is_id(token: Any) -> bool:
    return hasattr(token, "__index__") and not isinstance(token, bool) and token >= 0
