"""How a tokenizer writes numbers, and which tokens make up a number space."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any
from weakref import WeakKeyDictionary

from mechfourier.core.errors import InputError, check_count

Numbers = int | range | Sequence[str] | None
"""A number space: the first so many numbers, a range of them, or any ordered list of tokens."""

_MAX_NUMBERS = 10_000
_SINGLE_TOKENS: WeakKeyDictionary[Any, dict[str, int | None]] = WeakKeyDictionary()
_SIZES: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def continuation(tokenizer: Any, text: str) -> list[int]:
    """Token ids of `text` as it is written in the middle of a line.

    Tokenizing it alone would be wrong for the many tokenizers that put a space before the first word.
    """
    lead = tokenizer.encode(":", add_special_tokens=False)
    whole = tokenizer.encode(":" + text, add_special_tokens=False)
    if whole[: len(lead)] == lead and len(whole) > len(lead):
        return whole[len(lead) :]
    return tokenizer.encode(text, add_special_tokens=False)


def single_token(tokenizer: Any, text: str) -> int | None:
    """The one token that spells `text`, if there is one. Every filter asks for hundreds, so they are remembered."""
    known = _SINGLE_TOKENS.setdefault(tokenizer, {})
    if text not in known:
        ids = continuation(tokenizer, text)
        known[text] = (
            ids[0] if len(ids) == 1 and tokenizer.decode(ids).strip().lower() == text.strip().lower() else None
        )
    return known[text]


def single_token_runs(tokenizer: Any) -> dict[str, int]:
    """How many numbers from 0 up are single tokens, without a leading space and with one."""
    if _SIZES.get(tokenizer) != len(tokenizer):  # Tokens were added since.
        _SIZES[tokenizer], _SINGLE_TOKENS[tokenizer] = len(tokenizer), {}
    return {
        lead: next(n for n in count() if n == _MAX_NUMBERS or single_token(tokenizer, f"{lead}{n}") is None)
        for lead in ("", " ")
    }


@dataclass(frozen=True)
class Spelling:
    """The one spelling of answers that the lens, the filters and the score share.

    Attributes:
        values: The number that each token stands for. Words stand for their place in the list.
        token_ids: One token for each value.
        lead: What comes before the digits inside a token: a space, or nothing.
        separate_space: The space before a number is a token of its own, so prompts have to end with it.
        words: The tokens' text, where the space is a list of words.
    """

    values: range
    token_ids: tuple[int, ...]
    lead: str = ""
    separate_space: bool = False
    words: tuple[str, ...] = ()

    @property
    def by_digit(self) -> bool:
        return not self.words and self.values == range(10) and self.separate_space

    def write(self, answer: int) -> str:
        if not self.words:
            return f"{self.lead}{answer}"
        if answer not in self.values:
            raise InputError(
                f"The answer {answer} is no place in the list of {len(self.words)} tokens. "
                f"With a list as numbers=, answers count from 0 to {len(self.words) - 1}."
            )
        return self.words[answer]


def find_spelling(tokenizer: Any, numbers: Numbers = None) -> Spelling:
    """Check `numbers` against the tokenizer; by default take its longest run of single-token numbers."""
    if tokenizer is None:
        raise InputError("This model has no tokenizer. Pass tokenizer= when you load it.")
    numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers  # type: ignore[union-attr]
    runs = single_token_runs(tokenizer)
    leads = sorted(runs, key=lambda lead: -runs[lead])
    separate_space = runs[""] > 0 and runs[" "] == 0
    if isinstance(numbers, Sequence) and not isinstance(numbers, range | str):
        if all(isinstance(word, str) for word in numbers):
            return _spell_words(tokenizer, tuple(numbers), separate_space)
        numbers = _as_range(numbers)
    if numbers is None:
        numbers = range(runs[leads[0]])
    elif not isinstance(numbers, range):
        check_count("numbers", numbers, 2)
        numbers = range(int(numbers))
    if numbers.step != 1 or len(numbers) > _MAX_NUMBERS:
        raise InputError(f"numbers={numbers} must count up in steps of 1, and hold at most {_MAX_NUMBERS:,} numbers.")

    for lead in leads:
        ids = [single_token(tokenizer, f"{lead}{n}") for n in numbers]
        if None not in ids:
            return Spelling(numbers, tuple(i for i in ids if i is not None), lead, separate_space)
    split = next(n for n in numbers if single_token(tokenizer, f"{leads[0]}{n}") is None)
    raise InputError(
        f"numbers={numbers} holds {split}, which is not one token. This tokenizer has single tokens for the first "
        f"{runs['']} numbers, and for the first {runs[' ']} with a leading space. Pass a smaller numbers=."
    )


def _as_range(numbers: Sequence[Any]) -> range:
    if not all(isinstance(n, int) for n in numbers) or any(b != a + 1 for a, b in pairwise(numbers)):
        raise InputError("numbers= must be a count, consecutive whole numbers, or a list of token strings.")
    return range(numbers[0], numbers[-1] + 1)


def _spell_words(tokenizer: Any, words: tuple[str, ...], separate_space: bool) -> Spelling:
    ids = []
    for word in words:
        if (token := single_token(tokenizer, word)) is None:
            pieces = [tokenizer.decode([piece]) for piece in continuation(tokenizer, word)]
            raise InputError(
                f"{word!r} in numbers= is not one token: the tokenizer writes it as {pieces}. "
                "Try it with or without a leading space."
            )
        ids.append(token)
    if len(set(ids)) < max(len(ids), 2):
        raise InputError("numbers= must list at least two tokens, and none of them twice.")
    if words[0].strip().isdecimal():  # Numerals in a row are numbers, in the spelling that was asked for.
        lead, values = " " * words[0].startswith(" "), range(int(words[0]), int(words[0]) + len(words))
        if words == tuple(f"{lead}{n}" for n in values):
            return Spelling(values, tuple(ids), lead, separate_space)
    return Spelling(range(len(words)), tuple(ids), words=words)
