"""The part of speech of a predicted token, judged inside its own text."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

from torch import Tensor

from mechfourier.core.errors import InputError, MissingExtraError, import_extra
from mechfourier.engine.dataset import Measures, Observer
from mechfourier.engine.logits import top_tokens
from mechfourier.engine.losses import units
from mechfourier.engine.samples import MASKED_SHARE, SampleBatch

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


def tag_observer(tagger: Tagger) -> Observer:
    """Counts the tags of each text's predictions, under the name "categories"."""
    if not callable(tagger):
        raise InputError("tagger= takes a function from a text to its words, such as mf.outliers.spacy_tagger().")

    @lru_cache(maxsize=1024)  # Most random draws leave a text's predictions as they were.
    def words_of(text: str) -> list[Word]:
        return list(tagger(text))

    def observe(batch: SampleBatch, logits: Tensor) -> Measures:
        output, owners = units(logits, batch)
        predicted, owners = top_tokens(output).cpu(), owners.cpu()
        assert batch.real is not None  # Texts always have a mask.
        tallies = []
        for row in range(len(batch.rows)):
            filled = _filled(batch, row, predicted[owners == row].tolist())
            ids = batch.tokens[row][batch.real[row]].tolist()
            tallies.append(Counter(_tags(batch.backend.tokenizer, ids, filled, words_of)))
        return {"categories": tallies}

    return observe


def _filled(batch: SampleBatch, row: int, predicted: list[int]) -> dict[int, int]:
    """The predictions that are put into a text, by position. Of a decoder's, as few as an encoder has masks."""
    assert batch.inputs.scored is not None
    places = batch.inputs.scored[row].nonzero()[:, 0].tolist()
    if batch.backend.head != "causal":
        return dict(zip(places, predicted, strict=True))
    step = round(1 / MASKED_SHARE)
    return {place + 1: token for place, token in zip(places[::step], predicted[::step], strict=True)}


def _tags(tokenizer: Any, original: list[int], filled: dict[int, int], tagger: Tagger) -> list[str]:
    """The tag of the word in which each predicted token ends."""
    ids = [filled.get(place, token) for place, token in enumerate(original)]

    def text_up_to(end: int) -> str:
        return tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False).rstrip()

    words, tags = tagger(text_up_to(len(ids))), []
    for place in filled:
        end = len(text_up_to(place + 1))
        is_written = bool(tokenizer.decode([ids[place]], skip_special_tokens=True).strip())
        tags.append(next((tag for start, stop, tag in words if is_written and start < end <= stop), "no word"))
    return tags
