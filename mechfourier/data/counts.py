"""How often each token occurs, counted from a corpus or read from a file."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.errors import InputError, warn
from mechfourier.core.files import PathLike
from mechfourier.core.options import progress
from mechfourier.data.decoding import existing, format_of, read_text
from mechfourier.data.messages import brief
from mechfourier.data.tables.json_files import json_values
from mechfourier.data.tables.reading import TOTALS, read_table, totals_error
from mechfourier.data.texts import stream_texts

_COLUMNS = {"token": ("token", "word"), "count": ("count", "frequency")}
_MAX_COUNT = 2**63


@dataclass(frozen=True, repr=False)
class Counts:
    """How often each token occurs in a corpus. Two `Counts` can be added.

    Attributes:
        by_token: Maps each token to its count. A token is named by its entry in the vocabulary, or by its decoded text.
    """

    by_token: Mapping[str, float]

    def __post_init__(self) -> None:
        if not all(count < math.inf for count in self.by_token.values()):
            raise InputError("Counts must be finite. Drop the tokens whose count is NaN or infinite.")
        if any(count < 1 and count != 0 for count in self.by_token.values()):
            raise InputError("Counts are numbers of occurrences, not shares. Multiply them by the corpus's size.")

    def __repr__(self) -> str:
        return f"Counts({len(self.by_token):,} tokens, {sum(self.by_token.values()):,.0f} occurrences)"

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(Counter(self.by_token) + Counter(other.by_token))

    def by_id(self, tokenizer: Any) -> Float[Tensor, " vocab"]:
        """The count of each token id, and 0 for those not listed.

        The keys are read all one way, whichever explains more of them: "é" is one token as a byte-level vocabulary's
        entry, and another as decoded text.

        Args:
            tokenizer: The Hugging Face tokenizer whose ids index the result.
        """
        ids = list(range(len(tokenizer)))
        entries = tokenizer.convert_ids_to_tokens(ids)
        decoded = [tokenizer.decode([i], clean_up_tokenization_spaces=False) for i in ids]
        keys = max(entries, decoded, key=lambda names: sum(self.by_token.get(name, 0) for name in set(names)))
        if keys is decoded:  # Some lists were decoded with " ," tidied to ",". Such tokens share the count.
            tidy = tokenizer.clean_up_tokenization
            keys = [key if key in self.by_token else tidy(key) for key in keys]
        # Broken bytes all decode to U+FFFD, so a count under that key belongs to none of them.
        return torch.tensor([0 if "\ufffd" in (key or "") else self.by_token.get(key, 0) for key in keys]).double()


def count_tokens(model: Any, corpus: PathLike | Iterable[str], *, encoding: str | None = None) -> Counts:
    """Count a corpus of any size, streamed, with a model's tokenizer (or with a tokenizer itself).

    Args:
        model: The model, or its tokenizer.
        corpus: What `mf.read_texts` reads, a DataFrame, a `datasets` object, or any iterable of strings.
        encoding: The files' encoding. By default it is detected, but a text file of over 16 MiB is UTF-8.
    """
    tokenizer = model.tokenizer if hasattr(model, "hook_dict") else model
    texts = iter(progress(stream_texts(corpus, encoding=encoding), "Counting tokens"))
    tally = Counter[int]()
    while chunk := list(islice(texts, 256)):
        tally.update(chain.from_iterable(tokenizer(chunk, verbose=False)["input_ids"]))
    if not tally:
        raise InputError("The corpus holds no text to count.")
    return Counts(dict(zip(tokenizer.convert_ids_to_tokens(list(tally)), tally.values(), strict=True)))


def read_counts(path: PathLike, *, encoding: str | None = None) -> Counts:
    """Counts from JSON (an object, or a list of [token, count] as the paper publishes) or a `token`, `count` table.

    Args:
        path: The file. A token that it lists twice gets the sum of its counts.
        encoding: The file's encoding. By default it is detected.
    """
    pairs = _json_pairs(path, encoding) if format_of(existing(path)) == ".json" else None
    if pairs is None:
        pairs = _table_pairs(path, encoding)
    counts: dict[str, float] = {}
    for token, count in pairs:
        counts[token] = counts.get(token, 0) + count
    return Counts(counts)


def _json_pairs(path: PathLike, encoding: str | None) -> list[tuple[str, float]] | None:
    """The entries of an object of counts or of a list of pairs, or None if the file is laid out as a table."""
    # Objects come as tuples of their entries, since a dict would drop a token that is listed twice.
    content, *more_lines = json_values(str(path), read_text(path, encoding), tuple).values()
    if more_lines:
        return None
    if not isinstance(content, list | tuple) or not content:
        raise InputError(f"{path} holds no counts.")
    if isinstance(content, list) and isinstance(content[0], tuple):
        return None
    if isinstance(content, tuple) and any(isinstance(value, list | tuple) for _, value in content):
        return None
    return [_checked_pair(f"{path}, entry {number},", entry) for number, entry in enumerate(content, 1)]


def _checked_pair(origin: str, entry: object) -> tuple[str, float]:
    match entry:
        case [str(token), int(count) | float(count)] if not isinstance(count, bool):
            if count == 0 or 1 <= count <= _MAX_COUNT:
                return token, count
    raise InputError(f"{origin} is {brief(entry)}, and not a token with its number of occurrences.")


def _table_pairs(path: PathLike, encoding: str | None) -> list[tuple[str, float]]:
    table = read_table(path, _COLUMNS, encoding=encoding, of_tokens=True)
    origins = table["token"].origins
    tokens = [_without_padding(token) for token in table["token"].strings()]
    counts = table["count"].whole_numbers(_MAX_COUNT)
    if tokens[-1].strip() in TOTALS and len(tokens) > 1:
        if counts[-1] == sum(counts[:-1]):
            raise totals_error(origins[-1])
        if counts[-1] > sum(counts[:-1]):
            warn(f"{origins[-1]} is read as a token, though it outnumbers all others. Delete it if it is a total.")
    return [_checked_pair(origin, pair) for origin, *pair in zip(origins, tokens, counts, strict=True)]


def _without_padding(token: str) -> str:
    """A space before a word and a line break after it belong to the token, but a space after it does not."""
    return token if token.isspace() else token.rstrip(" \xa0")
