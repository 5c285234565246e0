"""Problems as the tokens that a model sees."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechfourier.core.errors import InputError
from mechfourier.data.operands import OperandPlaces
from mechfourier.data.spelling import Numbers, Spelling, continuations, find_spelling, spell_ids

if TYPE_CHECKING:
    from mechfourier.data.problems import Problems

_CHUNK = 1024  # Encodings are far larger than their ids, so only this many exist at once.


@dataclass(frozen=True)
class Tokenized:
    """Problems as unpadded token ids.

    Attributes:
        rows: Each prompt's tokens.
        answers: The tokens that should follow each.
        prompts: The text that was tokenized.
        notes: What the reader of a result should know about how the prompts were written.
        opening: How many tokens stand before the text's own.
    """

    rows: list[list[int]]
    answers: list[list[int]]
    prompts: list[str]
    spelling: Spelling
    notes: list[str] = field(default_factory=list)
    opening: int = 0


def pad(
    rows: Sequence[Sequence[int]], pad_id: int, side: str = "right"
) -> tuple[Int[Tensor, "batch pos"], Int[Tensor, "batch pos"]]:
    """Token ids and attention mask for rows of different lengths."""
    # Not the tokenizer's own padding, since a model may have no tokenizer, or no embedding for its padding token.
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]  # An empty row would be a tensor of floats.
    tokens = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
    return tokens.masked_fill(tokens < 0, pad_id), (tokens >= 0).long()


def bos_id(tokenizer: Any) -> int:
    """The token that opens a prompt, for a model that prepends one.

    Args:
        tokenizer: A Hugging Face tokenizer.
    """
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return token
    raise InputError("The model is set to prepend a BOS token, but its tokenizer has none. Use prepend_bos=False.")


def output_size(model: Any) -> int:
    """How many logits a TransformerLens model gives, which in a toy model can be fewer than it has tokens."""
    size = getattr(model.cfg, "d_vocab_out", -1)
    return size if size > 0 else model.cfg.d_vocab


def check_in_vocabulary(rows: Sequence[Sequence[int]], size: int, what: str) -> None:
    if (largest := max(map(max, rows))) >= size:
        raise InputError(
            f"{what} the token id {largest}, but the model's ids run from 0 to {size - 1}. "
            "If you added tokens to the tokenizer, call resize_token_embeddings before loading the model."
        )


def tokenize_for(problems: "Problems", model: Any, numbers: Numbers = None) -> Tokenized:
    """The problems as this TransformerLens model takes them."""
    _check_problems(problems)
    if problems.tokens is not None:
        answers = [[answer] for answer in problems.answers]
        spelling = spell_ids(output_size(model), numbers if model.tokenizer is None else None)
        found = Tokenized(problems.tokens, answers, problems.prompts, spelling)
        _check_fits(problems, found, model.cfg.n_ctx)
    elif model.tokenizer is None:
        raise InputError("This model has no tokenizer, so it cannot read text. Use mf.Problems.from_tokens.")
    else:
        found = tokenize(problems, model.tokenizer, model.cfg.default_prepend_bos, model.cfg.n_ctx, numbers)
    check_in_vocabulary(found.rows, model.cfg.d_vocab, "The prompts hold")
    check_in_vocabulary(found.answers, output_size(model), "The answers hold")
    return found


def tokenize(
    problems: "Problems", tokenizer: Any, prepend_bos: bool, context: int, numbers: Numbers = None
) -> Tokenized:
    """Write out and tokenize every problem, and check that it fits a context of this length."""
    _check_problems(problems)
    if problems.tokens is not None:
        raise InputError("These problems are token ids, but this needs prompts that are text.")
    spelling = find_spelling(tokenizer, numbers)
    prompts = [_write_prompt(problems, prompt, spelling, tokenizer) for prompt in problems.prompts]
    # A chat template writes whatever opening token its model wants.
    opening = [bos_id(tokenizer)] if prepend_bos and problems.chat_reply is None else []
    rows = [
        opening + row
        for start in range(0, len(prompts), _CHUNK)
        for row in tokenizer(prompts[start : start + _CHUNK], add_special_tokens=False, verbose=False)["input_ids"]
    ]
    distinct = list(set(problems.answers))
    spelled = dict(zip(distinct, continuations(tokenizer, [spelling.write(n) for n in distinct]), strict=True))
    answers = [spelled[answer] for answer in problems.answers]
    notes = _ending_notes(problems, prompts[0], spelling)
    if (place := problems.digit) is not None:
        for answer, ids in spelled.items():
            _check_digit_stands_alone(tokenizer, answer, ids, place)
        rows = [row + ids[: -1 - place] for row, ids in zip(rows, answers, strict=True)]
        prompts = [
            prompt + spelling.write(answer)[: -1 - place]
            for prompt, answer in zip(prompts, problems.answers, strict=True)
        ]
        answers = [[ids[-1 - place]] for ids in answers]
    found = Tokenized(rows, answers, prompts, spelling, notes, len(opening))
    _check_fits(problems, found, context)
    return found


def operand_positions(problems: "Problems", found: Tokenized, tokenizer: Any) -> list[OperandPlaces]:
    """The index of each operand's last token in each of `found.rows`."""
    places = [problems._operand_places(row) for row in range(len(problems))]
    if problems.tokens is not None:
        return places
    if not tokenizer.is_fast:
        raise InputError("The positions 'a' and 'b' need a fast tokenizer, which knows where its tokens come from.")
    positions = []
    for row, (prompt, written, ends) in enumerate(zip(problems.prompts, found.prompts, places, strict=True)):
        question = prompt[: max(ends) + 1]
        # The problem is the last thing in the text, after any examples. A chat template may trim its start.
        start = written.rfind(_question(prompt, problems.chat_reply).strip()) - (len(prompt) - len(prompt.lstrip()))
        if written[max(start, 0) : start + len(question)].strip() != question.strip():
            raise InputError(f"{problems._where(row)} is rewritten by the chat template, so its operands are lost.")
        encoded = tokenizer(written, add_special_tokens=False, verbose=False)
        positions.append(OperandPlaces(*(found.opening + encoded.char_to_token(start + end) for end in ends)))
    return positions


def _check_problems(problems: Any) -> None:
    if not hasattr(problems, "at_digit"):
        raise InputError(
            f"Expected Problems, but got {type(problems).__name__}. "
            "Pass a split such as mf.addition().test, or mf.Problems(prompts, answers)."
        )
    if not problems:
        raise InputError("There are no problems to run.")


def _check_fits(problems: "Problems", found: Tokenized, context: int) -> None:
    for row, (prompt, answer) in enumerate(zip(found.rows, found.answers, strict=True)):
        if (length := len(prompt) + len(answer) - 1) > context:
            raise InputError(
                f"{problems._where(row)} takes {length} tokens ({problems.prompts[row][:30]!r}…), but the "
                f"model's context holds {context}. Shorten it."
            )


def _check_digit_stands_alone(tokenizer: Any, answer: int, ids: list[int], place: int) -> None:
    pieces = [tokenizer.decode([token]).strip() for token in ids]
    if pieces[-1 - place :] != list(str(abs(answer))[-1 - place :]):
        raise InputError(
            f"This tokenizer does not write {answer} digit by digit, but as {pieces}, so the digit in place {place} "
            "is not a token of its own. Leave at_digit out, and use mf.fourier_lens."
        )


def _open_ended(text: str, spelling: Spelling) -> str:
    """The text as it stands just before a number."""
    if spelling.brings_space:
        return text.rstrip(" ")
    # After a digit, the answer is the rest of that number.
    if spelling.separate_space and text and not text[-1].isspace() and not text[-1].isdigit():
        return text + " "
    return text


def _ending_notes(problems: "Problems", first_prompt: str, spelling: Spelling) -> list[str]:
    endings = [text[-1:] for text in (problems.prompts if problems.chat_reply is None else [problems.chat_reply])]
    mid_number, notes = sum(ending.isdigit() for ending in endings), []
    if mid_number and spelling.brings_space:
        notes.append(f"{mid_number:,} prompts end in a digit. Their answers are scored as new numbers, after a space.")
    elif mid_number and spelling.separate_space:
        notes.append(
            f"{mid_number:,} prompts end in a digit, so their answers are scored as the rest of that number. "
            "End a prompt with a space to ask for a new one."
        )
    if spelling.separate_space and any(_open_ended(ending, spelling) == ending + " " for ending in endings):
        notes.append(f"The space before a number is a token here, so prompts end with it: {first_prompt[-60:]!r}.")
    return notes


def _question(prompt: str, reply: str | None) -> str:
    return prompt if reply is None else prompt.rstrip().removesuffix(reply).rstrip()


def _write_prompt(problems: "Problems", prompt: str, spelling: Spelling, tokenizer: Any) -> str:
    if (reply := problems.chat_reply) is None:
        solved = [_open_ended(question, spelling) + spelling.write(answer) for question, answer in problems.examples]
        return "\n".join([*solved, _open_ended(prompt, spelling)])
    if not tokenizer.chat_template:
        raise InputError("These problems are for a chat model, but the tokenizer has no chat template.")
    turns = []
    for question, answer in problems.examples:
        turns.append({"role": "user", "content": _question(question, reply)})
        turns.append({"role": "assistant", "content": _open_ended(reply, spelling) + spelling.write(answer)})
    turns.append({"role": "user", "content": _question(prompt, reply)})
    opening = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return opening + _open_ended(reply, spelling)
