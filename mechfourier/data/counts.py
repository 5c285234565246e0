"""How often each token occurs, counted from a corpus or read from a file."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike
from mechfourier.core.options import progress
from mechfourier.data.decoding import open_text
from mechfourier.data.tables import read_table
from mechfourier.data.texts import stream_texts


@dataclass(frozen=True, repr=False)
class Counts:
    """Occurrences by token, keyed by the vocabulary's own entries or by their decoded text."""

    by_token: Mapping[str, float]

    def __post_init__(self) -> None:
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


def count_tokens(model: Any, corpus: PathLike | Iterable[str]) -> Counts:
    """Count a corpus of any size, streamed, with a model's tokenizer (or with a tokenizer itself)."""
    tokenizer = model.tokenizer if hasattr(model, "hook_dict") else model
    texts, tally = iter(progress(stream_texts(corpus), "Counting tokens")), Counter[int]()
    while chunk := list(islice(texts, 256)):
        tally.update(chain.from_iterable(tokenizer(chunk, verbose=False)["input_ids"]))
    if not tally:
        raise InputError("The corpus holds no text to count.")
    return Counts(dict(zip(tokenizer.convert_ids_to_tokens(list(tally)), tally.values(), strict=True)))


def read_counts(path: PathLike) -> Counts:
    """Counts from JSON (an object, or a list of [token, count] as the paper publishes) or a `token`, `count` table."""
    if Path(path).suffix.lower() != ".json":
        rows = read_table(path, {"token": ("token", "word"), "count": ("count", "frequency")})
        pairs: Any = [
            (str(row.cells["token"]).rstrip() or row.text("token"), row.whole_number("count")) for row in rows
        ]
    else:
        with open_text(path) as file:
            try:
                content = json.load(file)
            except json.JSONDecodeError as error:
                raise InputError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from error
        pairs = list(content.items()) if isinstance(content, dict) else content
    if not isinstance(pairs, list) or not pairs:
        raise InputError(f"{path} holds no counts.")
    counts: dict[str, float] = {}
    for number, pair in enumerate(pairs, 1):
        match pair:
            case [str(token), int(count) | float(count)] if count == 0 or 1 <= count < float("inf"):
                counts[token] = counts.get(token, 0) + count
            case _:
                raise InputError(
                    f"{path}, entry {number}, is {pair!r}, and not a token with its number of occurrences."
                )
    return Counts(counts)
