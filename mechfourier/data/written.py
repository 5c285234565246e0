"""Reading an answer from the text that a model writes, and telling when it has ended."""

import math
import re

_NUMBER = re.compile(r" ?([-−]?)([1-9][0-9]{0,2}(?:,[0-9]{3}(?![0-9]))+|0|[1-9][0-9]*+)(\.[0-9]++)?+(?![0-9]|/[0-9])")
_NUMBER_SO_FAR = re.compile(r" ?[-−]?([0-9]+(,[0-9]{3})*(,[0-9]{0,2}|\.[0-9]*|/)?)?")
_MARKS_IN_A_NUMBER = (".", ",")


def read_number(text: str) -> float:
    """The number that a text starts with, or NaN. It may have a sign, decimals, and commas between its thousands."""
    if not (found := _NUMBER.match(text)):
        return math.nan
    sign, whole, decimals = found.groups("")
    return float(whole.replace(",", "") + decimals) * (-1 if sign else 1) + 0.0


def number_goes_on(text: str) -> bool:
    """Whether more text could change what `read_number` reads."""
    return _NUMBER_SO_FAR.fullmatch(text) is not None


def read_words(text: str, answer: str) -> str:
    """What a text gives in an answer's place: as much of it as agrees with that, and the rest of the word it is in."""
    end = next((at + 1 for at, pair in enumerate(zip(text, answer, strict=False)) if len(set(pair)) > 1), len(answer))
    while end < len(text) and (_continues(text[:end], text[end:]) or (text[:end].isspace() and text[:end] != answer)):
        end += 1
    return text[:end]


def words_go_on(text: str, answer: str) -> bool:
    """Whether more text could change what `read_words` reads."""
    given = read_words(text, answer)
    return any(read_words(text + more, answer) != given for more in ("a", "0"))


def _continues(before: str, after: str) -> bool:
    if before[-1].isdigit() and after[0] in _MARKS_IN_A_NUMBER:
        return after[1:2].isdigit()
    if before[-1] in _MARKS_IN_A_NUMBER:
        return before[-2:-1].isdigit() and after[0].isdigit()
    return _is_in_word(before[-1]) and _is_in_word(after[0])


def _is_in_word(character: str) -> bool:
    """Chinese, Japanese and Thai put no space after a word, so its end cannot be told."""
    return character.isalnum() and not ("\u2e80" <= character <= "\u9fff" or "\u0e00" <= character <= "\u0eff")
