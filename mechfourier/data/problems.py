"""Prompts with whole-number answers, and the tokens that a model sees for them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal

import torch
from jaxtyping import Int
from torch import Tensor

from mechfourier.core.errors import InputError, check_choice
from mechfourier.data.spelling import Numbers, Spelling, continuation, find_spelling

MAX_ANSWER = 2**53  # Tables hold predictions as floats, which are exact up to here.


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


@dataclass(frozen=True)
class Tokenized:
    """Problems as unpadded token ids."""

    rows: list[list[int]]
    answers: list[list[int]]
    prompts: list[str]
    spelling: Spelling


@dataclass(frozen=True, init=False, repr=False)
class Problems:
    """Prompts and their whole-number answers. Supports `len`, slices, lists of indices and iteration.

    Attributes:
        prompts: The questions.
        answers: One integer for each prompt.
        examples: Solved problems that come before every prompt, written in the model's own spelling of numbers.
        chat_reply: If set, prompts go through the tokenizer's chat template, and the model's turn starts with this.
        origins: Where each problem stands in its file, for messages.
    """

    prompts: list[str]
    answers: list[int]
    examples: tuple[tuple[str, int], ...]
    chat_reply: str | None
    origins: list[str] = field(compare=False)

    def __init__(
        self,
        prompts: Iterable[str],
        answers: Iterable[Any],
        *,
        examples: Iterable[tuple[str, int]] = (),
        chat_reply: str | None = None,
        origins: Iterable[str] = (),
    ) -> None:
        if isinstance(prompts, str) or not isinstance(answers, Iterable):
            raise InputError("Problems takes a list of prompts and a list of answers, even for one problem.")
        prompts, answers = list(prompts), [_whole(answer, row) for row, answer in enumerate(answers)]
        if len(prompts) != len(answers):
            raise InputError(f"There are {len(prompts)} prompts but {len(answers)} answers. Give one for each.")
        for row, prompt in enumerate(prompts):
            if not isinstance(prompt, str) or not prompt.strip():
                raise InputError(f"Problem {row} has the prompt {prompt!r}. A prompt must be text, and not empty.")
        vars(self).update(prompts=prompts, answers=answers, examples=tuple(examples), chat_reply=chat_reply)
        vars(self).update(origins=list(origins))

    def __len__(self) -> int:
        return len(self.prompts)

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return zip(self.prompts, self.answers, strict=True)

    def __getitem__(self, index: Any) -> "Problems":
        if isinstance(index, slice):
            rows: Any = range(len(self))[index]
        else:
            chosen = torch.as_tensor(index)
            rows = torch.arange(len(self))[chosen if chosen.numel() else chosen.long()].flatten().tolist()
        columns: dict[str, list[Any]] = {"prompts": self.prompts, "answers": self.answers, "origins": self.origins}
        taken: Any = {name: [values[row] for row in rows] for name, values in columns.items() if values}
        return replace(self, **taken)

    def __repr__(self) -> str:
        shots = f", {len(self.examples)}-shot" if self.examples else ""
        first = f", such as {self.prompts[0]!r} → {self.answers[0]}" if self.prompts else ""
        return f"Problems({len(self):,}{shots}{first})"

    def with_examples(self, examples: "Problems") -> "Problems":
        """The same problems, each preceded by these solved examples."""
        return replace(self, examples=tuple(examples))

    def as_chat(self, *, reply: str = "Answer:") -> "Problems":
        """The same problems for an instruction-tuned model, whose turn starts with `reply`."""
        return replace(self, chat_reply=reply)

    def encode(self, model: Any, *, numbers: Numbers = None, padding_side: Literal["left", "right"] = "right") -> Batch:
        """The tokens that mechfourier's own runs feed `model`, padded and on its device. Give `numbers` if they do."""
        check_choice("padding_side", padding_side, ("left", "right"))
        if not hasattr(model, "hook_dict"):
            raise InputError(f"Expected a TransformerLens model, but got {type(model).__name__}. Use mf.load(...).")
        found = tokenize(self, model.tokenizer, model.cfg.default_prepend_bos, model.cfg.n_ctx, numbers)
        tokens, mask = pad(found.rows, model.tokenizer.pad_token_id or 0, padding_side)
        answer_ids = torch.tensor([ids[0] if len(ids) == 1 else -1 for ids in found.answers])
        device = next(model.parameters()).device
        return Batch(tokens.to(device), mask.to(device), answer_ids.to(device), found.answers, found.prompts)


def _whole(answer: Any, row: int) -> int:
    value = answer.item() if hasattr(answer, "item") else answer
    if isinstance(value, bool) or not isinstance(value, Real) or value % 1 != 0 or abs(value) > MAX_ANSWER:  # type: ignore[operator]
        raise InputError(f"Problem {row} has the answer {answer!r}. An answer must be a whole number up to 2**53.")
    return int(value)  # type: ignore[call-overload]


def pad(
    rows: Sequence[Sequence[int]], pad_id: int, side: str = "right"
) -> tuple[Int[Tensor, "batch pos"], Int[Tensor, "batch pos"]]:
    """Token ids and attention mask for rows of different lengths."""
    width = max(map(len, rows))

    def fill(row: Sequence[int], value: int) -> list[int]:
        padding = [value] * (width - len(row))
        return [*row, *padding] if side == "right" else [*padding, *row]

    return torch.tensor([fill(row, pad_id) for row in rows]), torch.tensor([fill([1] * len(row), 0) for row in rows])


def tokenize(problems: Problems, tokenizer: Any, prepend_bos: bool, context: int, numbers: Numbers = None) -> Tokenized:
    """Write out and tokenize every problem, and check that it fits a context of this length."""
    if not isinstance(problems, Problems):
        raise InputError(
            f"Expected Problems, but got {type(problems).__name__}. "
            "Pass a split such as mf.addition().test, or mf.Problems(prompts, answers)."
        )
    if not problems:
        raise InputError("There are no problems to run.")
    spelling = find_spelling(tokenizer, numbers)
    prompts = [_write_prompt(problems, prompt, spelling, tokenizer) for prompt in problems.prompts]
    # A chat template writes whatever opening token its model wants.
    opening = [bos_id(tokenizer)] if prepend_bos and problems.chat_reply is None else []
    rows = [
        opening + row
        for start in range(0, len(prompts), 1024)  # In chunks, since encodings are far larger than their ids.
        for row in tokenizer(prompts[start : start + 1024], add_special_tokens=False, verbose=False)["input_ids"]
    ]
    spelled = {answer: continuation(tokenizer, spelling.write(answer)) for answer in set(problems.answers)}
    answers = [spelled[answer] for answer in problems.answers]
    for index, (row, answer) in enumerate(zip(rows, answers, strict=True)):
        if len(row) + len(answer) - 1 > context:
            where = problems.origins[index] if problems.origins else f"The problem in row {index}, counting from 0,"
            raise InputError(
                f"{where} takes {len(row) + len(answer) - 1} tokens ({problems.prompts[index][:30]!r}…), but the "
                f"model's context holds {context}. Shorten it."
            )
    return Tokenized(rows, answers, prompts, spelling)


def bos_id(tokenizer: Any) -> int:
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return token
    raise InputError("The model is set to prepend a BOS token, but its tokenizer has none. Use prepend_bos=False.")


def _write_prompt(problems: Problems, prompt: str, spelling: Spelling, tokenizer: Any) -> str:
    def open_ended(text: str) -> str:
        if spelling.lead or (spelling.words and spelling.words[0].startswith(" ")):
            return text.rstrip(" ")  # The answer's token brings its own space.
        return text + " " if spelling.separate_space and text and not text[-1].isspace() else text

    if (reply := problems.chat_reply) is None:
        solved = [open_ended(question) + spelling.write(answer) for question, answer in problems.examples]
        return "\n".join([*solved, open_ended(prompt)])
    if not tokenizer.chat_template:
        raise InputError("These problems are for a chat model, but the tokenizer has no chat template.")

    def ask(question: str) -> dict[str, str]:
        return {"role": "user", "content": question.rstrip().removesuffix(reply).rstrip()}

    turns = []
    for question, answer in problems.examples:
        turns += [ask(question), {"role": "assistant", "content": open_ended(reply) + spelling.write(answer)}]
    opening = tokenizer.apply_chat_template([*turns, ask(prompt)], tokenize=False, add_generation_prompt=True)
    return opening + open_ended(reply)
