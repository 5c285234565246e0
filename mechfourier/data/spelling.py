"""How a tokenizer writes numbers, and which tokens make up a number space."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

from mechfourier.core.errors import InputError, check_count

_MAX_NUMBERS = 10_000
_CHUNK = 100


@dataclass
class _Known:
    """What has been found out about a tokenizer of this size. Every filter asks for hundreds of tokens."""

    size: int
    single_tokens: dict[str, int | None] = field(default_factory=dict)
    default: "Spelling | None" = None


_KNOWN: WeakKeyDictionary[Any, _Known] = WeakKeyDictionary()


def _known(tokenizer: Any) -> _Known:
    size = tokenizer.vocab_size + len(tokenizer.added_tokens_decoder)  # Its len() would copy the vocabulary.
    if tokenizer not in _KNOWN or _KNOWN[tokenizer].size != size:
        _KNOWN[tokenizer] = _Known(size)
    return _KNOWN[tokenizer]


def continuations(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Token ids of each text as it is written in the middle of a line.

    Tokenizing it alone would be wrong for the many tokenizers that put a space before the first word.

    Args:
        tokenizer: A Hugging Face tokenizer.
        texts: Such as numbers, with or without a leading space.
    """
    lead, *wholes = tokenizer([":" + text for text in ("", *texts)], add_special_tokens=False)["input_ids"]
    return [
        whole[len(lead) :]
        if whole[: len(lead)] == lead and len(whole) > len(lead)
        else tokenizer.encode(text, add_special_tokens=False)
        for text, whole in zip(texts, wholes, strict=True)
    ]


def continuation(tokenizer: Any, text: str) -> list[int]:
    return continuations(tokenizer, [text])[0]


def single_tokens(tokenizer: Any, texts: Sequence[str]) -> list[int | None]:
    """The one token that spells each text, if there is one."""
    known = _known(tokenizer).single_tokens
    if new := [text for text in texts if text not in known]:
        singles = {text: ids for text, ids in zip(new, continuations(tokenizer, new), strict=True) if len(ids) == 1}
        known.update(dict.fromkeys(new))
        for (text, ids), decoded in zip(singles.items(), _decoded(tokenizer, list(singles.values())), strict=True):
            if decoded.strip().lower() == text.strip().lower():  # Not the unknown token.
                known[text] = ids[0]
    return [known[text] for text in texts]


def _decoded(tokenizer: Any, rows: list[list[int]]) -> list[str]:
    if tokenizer.is_fast:  # One call into the compiled tokenizer, where `batch_decode` makes one for each row.
        return tokenizer.backend_tokenizer.decode_batch(rows, skip_special_tokens=False)
    return [tokenizer.decode(ids) for ids in rows]


def _run_length(tokenizer: Any, lead: str) -> int:
    """How many numbers from 0 up are single tokens."""
    for start in range(0, _MAX_NUMBERS, _CHUNK):
        ids = single_tokens(tokenizer, [f"{lead}{n}" for n in range(start, start + _CHUNK)])
        if None in ids:
            return start + ids.index(None)
    return _MAX_NUMBERS


@dataclass(frozen=True, repr=False)
class Spelling:
    """The one spelling of answers that the lens, the filters and the score share.

    Attributes:
        values: The number that each token stands for. Words stand for their place in the list.
        token_ids: One token for each value.
        lead: What comes before the digits inside a token: a space, or nothing.
        separate_space: The space before a number is a token of its own, so prompts have to end with it.
        words: The tokens' text, where the space is a list of words.
        given: The user chose the space, so it is taken exactly as it is.
        ids: There is no tokenizer, and each number is its own token id.
    """

    values: range
    token_ids: tuple[int, ...]
    lead: str = ""
    separate_space: bool = False
    words: tuple[str, ...] = ()
    given: bool = False
    ids: bool = False

    def __repr__(self) -> str:
        if self.words:
            return repr(list(self.words))
        return f"{self.values} with a leading space" if self.lead else str(self.values)

    @property
    def circular(self) -> bool:
        """Whether the last number is followed by the first, as residues and weekdays are."""
        return self.ids or bool(self.words)

    @property
    def brings_space(self) -> bool:
        """Whether an answer's token starts with its own space."""
        return (self.words[0] if self.words else self.lead).startswith(" ")

    def writes_like(self, other: "Spelling") -> bool:
        return (self.lead, self.words) == (other.lead, other.words)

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


Numbers = int | range | Sequence[str] | Spelling | None
"""A number space: the first so many numbers, a range of them, any ordered list of tokens, or one already settled."""


def spell_ids(size: int, numbers: Numbers = None) -> Spelling:
    """The number space of a model with `size` logits and no tokenizer: by default, all of them."""
    if isinstance(numbers, Spelling):
        return numbers
    values = range(size) if numbers is None else _as_range(numbers)
    if values.step != 1 or values.start < 0 or values.stop > size:
        raise InputError(f"numbers={values} must count up in steps of 1, within this model's {size} logits.")
    return Spelling(values, tuple(values), given=numbers is not None, ids=True)


def find_spelling(tokenizer: Any, numbers: Numbers = None) -> Spelling:
    """Check `numbers` against the tokenizer; by default take its longest run of single-token numbers.

    Args:
        tokenizer: A Hugging Face tokenizer.
        numbers: A count, a range or a list of tokens.
    """
    if isinstance(numbers, Spelling):
        return numbers
    if tokenizer is None:
        raise InputError("This model has no tokenizer. Pass tokenizer= when you load it.")
    if numbers is not None:
        return _spell(tokenizer, numbers)
    known = _known(tokenizer)
    known.default = known.default or _spell(tokenizer, None)
    return known.default


def _spell(tokenizer: Any, numbers: Any) -> Spelling:
    numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers
    runs = {lead: _run_length(tokenizer, lead) for lead in ("", " ")}
    leads = sorted(runs, key=lambda lead: -runs[lead])
    separate_space = runs[""] > 0 and runs[" "] == 0
    if isinstance(numbers, list | tuple) and all(isinstance(word, str) for word in numbers):
        return _spell_words(tokenizer, tuple(numbers), separate_space)
    given = numbers is not None
    numbers = _as_range(numbers) if given else range(runs[leads[0]])
    if numbers.step != 1 or numbers.stop - numbers.start > _MAX_NUMBERS:
        raise InputError(f"numbers={numbers} must count up in steps of 1, and hold at most {_MAX_NUMBERS:,} numbers.")

    for lead in leads:
        ids = single_tokens(tokenizer, [f"{lead}{n}" for n in numbers])
        if None not in ids:
            return Spelling(numbers, tuple(i for i in ids if i is not None), lead, separate_space, given=given)
    split = numbers[single_tokens(tokenizer, [f"{leads[0]}{n}" for n in numbers]).index(None)]
    raise InputError(
        f"numbers={numbers} holds {split}, which is not one token. This tokenizer has single tokens for the first "
        f"{runs['']} numbers, and for the first {runs[' ']} with a leading space. Pass a smaller numbers=."
    )


def _as_range(numbers: Any) -> range:
    if isinstance(numbers, range):
        return numbers
    if isinstance(numbers, str) or not isinstance(numbers, Sequence):
        check_count("numbers", numbers, 2)
        return range(int(numbers))
    if not numbers or not all(isinstance(n, int) for n in numbers) or any(b != a + 1 for a, b in pairwise(numbers)):
        raise InputError("numbers= must be a count, consecutive whole numbers, or a list of token strings.")
    return range(numbers[0], numbers[-1] + 1)


def _spell_words(tokenizer: Any, words: tuple[str, ...], separate_space: bool) -> Spelling:
    ids = []
    for word, token in zip(words, single_tokens(tokenizer, words), strict=True):
        if token is None:
            pieces = [tokenizer.decode([piece]) for piece in continuation(tokenizer, word)]
            raise InputError(
                f"{word!r} in numbers= is not one token: the tokenizer writes it as {pieces}. "
                "Try it with or without a leading space."
            )
        ids.append(token)
    if len(set(ids)) < max(len(ids), 2):
        raise InputError("numbers= must list at least two tokens, and none of them twice.")
    if words[0].strip().isdecimal():  # Numerals in a row are numbers, in the spelling that was asked for.
        lead = " " if words[0].startswith(" ") else ""
        values = range(int(words[0]), int(words[0]) + len(words))
        if words == tuple(f"{lead}{n}" for n in values):
            return Spelling(values, tuple(ids), lead, separate_space, given=True)
    return Spelling(range(len(words)), tuple(ids), words=words, given=True)
