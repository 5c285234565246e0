"""Problems as the tokens that a model sees."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechfourier.core.errors import InputError, warn
from mechfourier.data.prefix_tree import shared_length
from mechfourier.data.spelling import Numbers, Spelling, continuation, find_spelling, spell_ids

if TYPE_CHECKING:
    from mechfourier.data.problems import Problems

Answer = Any
"""A whole number, a text, or for a prompt of token ids one id or a tuple of them."""
_CHUNK = 1024  # Encodings are far larger than their ids, so only this many exist at once.


@dataclass(frozen=True)
class Joined:
    """A prompt and its answer, tokenized as one text and then cut where the model takes over.

    Attributes:
        text: What the prompt's tokens spell.
        carried: The end of the prompt as it was written, where that shares a token with the answer.
        gap: How many of the answer's tokens come before its own text, as a lone space does.
        gap_text: What those spell.
    """

    prompt: list[int]
    answer: list[int]
    text: str
    carried: str = ""
    gap: int = 0
    gap_text: str = ""

    def past_gap(self) -> "Joined":
        """With the gap in the prompt, so that the next token is the answer's own."""
        cut = self.gap
        return Joined(self.prompt + self.answer[:cut], self.answer[cut:], self.text + self.gap_text) if cut else self

    def without(self, ending: str, ids: list[int]) -> "Joined":
        """With this ending left for the model to write, if the prompt has it."""
        cut = len(self.prompt) - len(ids)
        if self.carried or cut < 1 or not ids or self.prompt[cut:] != ids or not self.text.endswith(ending):
            return self
        text, gap = self.text.removesuffix(ending), len(ids) + self.gap
        return Joined(self.prompt[:cut], ids + self.answer, text, ending, gap, ending + self.gap_text)


@dataclass(frozen=True)
class Tokenized:
    """Problems as unpadded token ids.

    Attributes:
        notes: What the reader of a result should know about how the prompts were written.
    """

    joined: list[Joined]
    spelling: Spelling
    notes: list[str] = field(default_factory=list)

    @property
    def rows(self) -> list[list[int]]:
        return [each.prompt for each in self.joined]

    @property
    def answers(self) -> list[list[int]]:
        return [each.answer for each in self.joined]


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


def opened(ids: list[int], opening: list[int]) -> list[int]:
    """The ids after the opening token, unless the text itself starts with that, as one from a chat template may."""
    return ids if ids[: len(opening)] == opening else opening + ids


def decoded(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def tokens_over(offsets: Sequence[tuple[int, int]], characters: range) -> list[int]:
    """Which tokens hold any of these characters."""
    return [index for index, (start, end) in enumerate(offsets) if start < characters.stop and end > characters.start]


def offsets_of(tokenizer: Any, text: str, purpose: str) -> tuple[list[int], list[tuple[int, int]]]:
    """A text's tokens, and the characters that each comes from."""
    if not tokenizer.is_fast:
        raise InputError(f"{purpose} needs a fast tokenizer, which knows where its tokens come from.")
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], encoded["offset_mapping"]


def chat_text(tokenizer: Any, turns: Sequence[Any], **options: Any) -> str:
    """A conversation in the tokenizer's template, with the assistant's turn begun if it is next."""
    if not (tokenizer.chat_template or options.get("chat_template")):
        raise InputError("This data is for a chat model, but the tokenizer has no chat template.")
    options = {"add_generation_prompt": turns[-1]["role"] != "assistant", **options}
    return tokenizer.apply_chat_template(list(turns), tokenize=False, **options)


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
        answers = [list(answer) if isinstance(answer, tuple) else [int(answer)] for answer in problems.answers]
        spelling = spell_ids(output_size(model), numbers if model.tokenizer is None else None)
        found = Tokenized(list(map(Joined, problems.tokens, answers, problems.prompts)), spelling)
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
    written = [
        _write(problems, *pair, spelling, tokenizer) for pair in zip(problems.prompts, problems.answers, strict=True)
    ]
    joined = _join_all(tokenizer, written, numeric=problems.are_numbers)
    if not problems.are_numbers and (unknown := tokenizer.unk_token_id) != tokenizer.eos_token_id:
        for row in (row for row, each in enumerate(joined) if unknown in each.answer):
            raise InputError(
                f"{problems._where(row)} has the answer {written[row][1]!r}, which the model cannot write."
            )
    if (place := problems.digit) is not None:
        joined = [
            _at_digit(tokenizer, each, text, place) for each, text in zip(joined, map("".join, written), strict=True)
        ]
    if prepend_bos and problems.chat_reply is None:  # A chat template writes whatever opening token its model wants.
        opening = [bos_id(tokenizer)]
        joined = [replace(each, prompt=opened(each.prompt, opening)) for each in joined]
    found = Tokenized(joined, spelling, _join_notes(problems, written, spelling))
    _check_fits(problems, found, context)
    return found


def span_tokens(problems: "Problems", found: Tokenized, tokenizer: Any, name: str) -> list[Sequence[int]]:
    """The indices of an operand's tokens, or another span's, in each of `found.rows`."""
    spans = [problems._span(name, row) for row in range(len(problems.prompts))]
    if problems.tokens is not None:
        return list(spans)
    places: list[Sequence[int]] = []
    for row, (prompt, joined, span) in enumerate(zip(problems.prompts, found.joined, spans, strict=True)):
        written, question = joined.text + joined.carried, prompt[: span.stop]
        # The problem is the last thing in the text, after any examples. A chat template may trim its start.
        start = written.rfind(_question(prompt, problems.chat_reply).strip()) - (len(prompt) - len(prompt.lstrip()))
        if written[max(start, 0) : start + len(question)].strip() != question.strip():
            raise InputError(f"{problems._where(row)} is rewritten by the chat template, so {name!r} is lost.")
        ids, offsets = offsets_of(tokenizer, joined.text, f"The position {name!r}")
        opening = int(ids[:1] != joined.prompt[:1])
        places.append([opening + index for index in tokens_over(offsets, range(start + span.start, start + span.stop))])
        if not places[-1]:
            raise InputError(f"{problems._where(row)} has no token of its own for {name!r}.")
    return places


def _join_all(tokenizer: Any, written: list[tuple[str, str]], *, numeric: bool) -> list[Joined]:
    joined: list[Joined] = []
    for start in range(0, len(written), _CHUNK):
        part = written[start : start + _CHUNK]
        texts = [text for prompt, answer in part for text in (prompt, prompt + answer)]
        ids = iter(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
        joined += [_join(tokenizer, *pair, next(ids), next(ids), numeric=numeric) for pair in part]
    # Where some answers take their prompt's ending with them, as ":-" does, one that stayed would give the others away.
    for ending, merged in {each.carried: each for each in joined if each.carried}.items():
        ids = tokenizer.encode(merged.text + ending, add_special_tokens=False, verbose=False)[len(merged.prompt) :]
        joined = [each.without(ending, ids) for each in joined]
    return joined


def _join(tokenizer: Any, prompt: str, answer: str, alone: list[int], whole: list[int], *, numeric: bool) -> Joined:
    cut, carried = len(alone), ""
    if whole[:cut] != alone:
        cut, text = shared_length([alone, whole]), decoded(tokenizer, alone)
        while cut + 1 < len(whole) and text.startswith(decoded(tokenizer, whole[: cut + 1])):
            cut += 1
        carried = text[len(decoded(tokenizer, whole[:cut])) :]
    # A number that merged with the digits before it would be another number, and an empty prompt predicts nothing.
    if not 0 < cut < len(whole) or (numeric and prompt[-1].isdigit() and answer[0].isdigit()):
        if not (ids := continuation(tokenizer, answer)):
            raise InputError(f"The tokenizer has no token for the answer {answer!r}.")
        return Joined(alone, ids, prompt)
    gap = answer.startswith(" ") and len(whole) - cut > 1 and not decoded(tokenizer, whole[cut : cut + 1]).strip(" ")
    return Joined(whole[:cut], whole[cut:], prompt.removesuffix(carried), carried, int(gap), " " * gap)


def _at_digit(tokenizer: Any, joined: Joined, text: str, place: int) -> Joined:
    pieces, cut = [decoded(tokenizer, [token]).strip() for token in joined.answer], -1 - place
    if pieces[cut:] != list(text[cut:]):
        raise InputError(
            f"This tokenizer does not write {''.join(pieces)} digit by digit, but as {pieces}, so the digit in place "
            f"{place} is not a token of its own. Leave at_digit out, and use mf.fourier_lens."
        )
    return Joined(joined.prompt + joined.answer[:cut], [joined.answer[cut]], text[:cut])


def _check_problems(problems: Any) -> None:
    if not hasattr(problems, "at_digit"):
        raise InputError(
            f"Expected Problems, but got {type(problems).__name__}. "
            "Pass a split such as mf.addition().test, or mf.Problems(prompts, answers)."
        )
    if not problems:
        raise InputError("There are no problems to run.")


def _check_fits(problems: "Problems", found: Tokenized, context: int) -> None:
    for row, each in enumerate(found.joined):
        if (length := len(each.prompt) + len(each.answer) - 1) > context:
            raise InputError(
                f"{problems._where(row)} takes {length} tokens ({problems.prompts[row][:30]!r}…), but the "
                f"model's context holds {context}. Shorten it."
            )


def _join_notes(problems: "Problems", written: list[tuple[str, str]], spelling: Spelling) -> list[str]:
    if not problems.are_numbers:
        fused = [(prompt, answer) for prompt, answer in written if prompt[-1].islower() and answer[0].isalpha()]
        if not fused:
            return []
        example = fused[0][0][-20:] + fused[0][1][:20]
        return [warn(f"{len(fused):,} answers go on with their prompt's last word: {example!r}. Is a space missing?")]
    mid_number = sum(prompt[-1].isdigit() for prompt, _ in written)
    if mid_number and spelling.brings_space:
        return [f"{mid_number:,} prompts end in a digit. Their answers are scored as new numbers, after a space."]
    if mid_number and spelling.separate_space:
        return [
            f"{mid_number:,} prompts end in a digit, so their answers are scored as the rest of that number. "
            "End a prompt with a space to ask for a new one."
        ]
    return []


def _question(prompt: str, reply: str | None) -> str:
    return prompt if reply is None else prompt.rstrip().removesuffix(reply).rstrip()


def _answered(text: str, answer: Answer, spelling: Spelling) -> tuple[str, str]:
    """The text, and the answer as it is written after that."""
    written = spelling.write(answer) if isinstance(answer, int) else str(answer)
    if written.startswith(" "):
        return text.rstrip(" "), written
    # After a digit, the answer is the rest of that number.
    if isinstance(answer, int) and spelling.separate_space and text and not (text[-1].isspace() or text[-1].isdigit()):
        return text, " " + written
    return text, written


def _write(problems: "Problems", prompt: str, answer: Answer, spelling: Spelling, tokenizer: Any) -> tuple[str, str]:
    if (reply := problems.chat_reply) is None:
        solved = ["".join(_answered(*example, spelling)) for example in problems.examples]
        return _answered("\n".join([*solved, prompt]), answer, spelling)
    turns = []
    for question, solution in problems.examples:
        turns.append({"role": "user", "content": _question(question, reply)})
        turns.append({"role": "assistant", "content": "".join(_answered(reply, solution, spelling))})
    turns.append({"role": "user", "content": _question(prompt, reply)})
    return _answered(chat_text(tokenizer, turns, **problems.chat_options) + reply, answer, spelling)
