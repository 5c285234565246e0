"""The part of speech of a predicted token, judged inside its own text."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from mechfourier.core.errors import MissingExtraError, import_extra

Word = tuple[int, int, str]
Tagger = Callable[[str], Iterable[Word]]
"""From a text to its words, each as (first character, one past its last, tag)."""


@cache
def spacy_tagger(name: str = "en_core_web_sm") -> Tagger:
    """A tagger for `prediction_tags` that gives a spaCy model's universal part-of-speech tags.

    Args:
        name: The name of an installed spaCy model.
    """
    try:
        pipeline = import_extra("spacy", "spacy").load(name, exclude=["parser", "ner", "lemmatizer"])
    except OSError as error:
        raise MissingExtraError(f"spaCy has no model {name!r}. Run python -m spacy download {name}.") from error
    return lambda text: [(word.idx, word.idx + len(word), word.pos_) for word in pipeline(text)]


def tags_of(
    tokenizer: Any, tagger: Tagger, original: Sequence[int], predicted: Sequence[tuple[int, int]]
) -> Counter[str]:
    """The tags of the words in which some predictions end, once each (position, token) is put into the text."""
    filled = dict(predicted)
    ids = [filled.get(place, token) for place, token in enumerate(original)]

    def text_up_to(end: int) -> str:
        return tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False).rstrip()

    words, tags = list(tagger(text_up_to(len(ids)))), []
    for place in filled:
        end = len(text_up_to(place + 1))
        is_written = bool(tokenizer.decode([ids[place]], skip_special_tokens=True).strip())
        tags.append(next((tag for start, stop, tag in words if is_written and start < end <= stop), "no word"))
    return Counter(tags)
