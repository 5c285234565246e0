"""Texts as pieces that fit a model. Long texts are split, never cut short."""

import random
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mechfourier.core.errors import InputError, check_count
from mechfourier.data.labelled import Labelled
from mechfourier.data.tokenizing import bos_id, check_in_vocabulary
from mechfourier.models.backends import Backend
from mechfourier.models.tokenization import appends_eos

DEFAULT_WINDOW = 512


@dataclass(frozen=True)
class Piece:
    """Some of one text's tokens, with the special ones that the model wants around them.

    Attributes:
        example: Which text it comes from.
        first_segment: How many of the tokens belong to the first text of a pair.
    """

    example: int
    ids: np.ndarray
    first_segment: int


class Cutter:
    """Cuts one model's texts.

    Args:
        objective: What the pieces will be scored by, or None if they are only read.

    Attributes:
        special: The ids that are no part of any text.
    """

    def __init__(self, backend: Backend, max_tokens: int | None, objective: str | None) -> None:
        self._backend, self._tokenizer, self._objective = backend, backend.tokenizer, objective
        tokenizer = self._tokenizer
        if max_tokens is not None:
            check_count("max_tokens", max_tokens, 4)
        if objective == "masked-LM" and tokenizer.mask_token_id is None:
            raise InputError(f"The tokenizer of {backend.name} has no mask token.")
        self._window = min(max_tokens or DEFAULT_WINDOW, backend.context)
        self.special = set(tokenizer.all_special_ids)
        if backend.head == "causal" or tokenizer.cls_token_id is None:
            self._opening = [bos_id(tokenizer)] if backend.prepends_bos else []
            # T5's tokenizer closes each text, though it opens none.
            self._closing = [tokenizer.eos_token_id] if backend.head == "none" and appends_eos(tokenizer) else []
        else:
            self.special.discard(tokenizer.unk_token_id)  # A decoder's is its end token too, but here it is a word.
            self._opening = [tokenizer.cls_token_id]
            self._closing = [tokenizer.eos_token_id if tokenizer.sep_token_id is None else tokenizer.sep_token_id]

    def pieces(self, data: list[str] | Labelled, sample: int | None, seed: int, *, whole: bool) -> list[Piece]:
        """The pieces of all the texts, or `sample` of them drawn at random. `whole` makes one piece of each text."""
        order = list(range(len(data)))
        if sample is not None:
            random.Random(seed).shuffle(order)
        found: list[Piece] = []
        for done, row in enumerate(order, 1):
            found += [self._whole(data, row)] if whole and isinstance(data, Labelled) else self._split(data, row)
            if sample is not None and done >= sample and len(found) >= 4 * sample:  # Enough to draw from.
                break
        if sample is not None and len(found) > sample:
            found = sorted(random.Random(seed).sample(found, sample), key=lambda piece: piece.example)
        if not found:
            raise InputError("There is too little text: no text has a token to predict.")
        check_in_vocabulary([[piece.ids.max()] for piece in found], self._backend.vocab_size, "The texts hold")
        return found

    def _whole(self, data: Labelled, row: int) -> Piece:
        encoded = self._tokenizer(data.texts[row], None if data.pairs is None else data.pairs[row], verbose=False)
        ids = encoded["input_ids"]
        if ids[: len(self._opening)] != self._opening and not self._closing:  # A decoder that was told to have a BOS.
            ids = self._opening + ids
        if len(ids) > self._backend.context:
            raise InputError(
                f"Text {row} takes {len(ids)} tokens, but the model takes {self._backend.context}. "
                "A label belongs to the whole text, so it cannot be split: shorten it."
            )
        return Piece(row, np.array(ids, dtype=np.int32), len(ids) - sum(encoded.get("token_type_ids", ())))

    def _split(self, data: list[str] | Labelled, row: int) -> list[Piece]:
        if not isinstance(data, Labelled):
            text = data[row]
        else:
            text = data.texts[row] if data.pairs is None else f"{data.texts[row]} {data.pairs[row]}"
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False) if text.strip() else []
        room = self._window - len(self._opening) - len(self._closing)
        # Nothing predicts a piece's first token, so without an opening one it repeats the last piece's end.
        overlap = int(self._objective == "next-token" and not self._opening)
        if room <= overlap:
            raise InputError(f"The context of {self._backend.name}, {self._window} tokens, is too short for a text.")
        count = -(-(len(ids) - overlap) // (room - overlap))
        bounds = [(len(ids) - overlap) * piece // max(count, 1) for piece in range(count + 1)]
        bodies = [ids[start : end + overlap] for start, end in pairwise(bounds)]
        if self._objective == "masked-LM":
            bodies = [body for body in bodies if set(body) - self.special]
        rows = [np.array([*self._opening, *body, *self._closing], dtype=np.int32) for body in bodies]
        return [Piece(row, ids, len(ids)) for ids in rows]
