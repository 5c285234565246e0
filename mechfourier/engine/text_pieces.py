"""Texts, chats and token ids as pieces that fit a model. Long ones are split, never cut short."""

import random
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from mechfourier.core.errors import InputError, check_count
from mechfourier.data.chats import Chats, chat_tokens, exchanges
from mechfourier.data.labelled import Labelled
from mechfourier.data.token_rows import TokenRows
from mechfourier.data.tokenizing import bos_id, check_in_vocabulary, opened
from mechfourier.models.backends import Backend
from mechfourier.models.layout import mask_from_padding
from mechfourier.models.tokenization import appends_eos

DEFAULT_WINDOW = 512
Texts = list[str] | Labelled | Chats | TokenRows


@dataclass(frozen=True)
class Piece:
    """Some of one text's tokens, with the special ones that the model wants around them.

    Attributes:
        example: Which text it comes from.
        second_segment: How many of the tokens belong to the second text of a pair.
        targets: Which of the tokens are predicted. None is all of them.
        number: Which of its text's pieces it is.
        count: How many pieces that text makes.
        twin: The tokens of the piece whose masks it takes, if not its own.
    """

    example: int
    ids: np.ndarray
    second_segment: int = 0
    targets: np.ndarray | None = None
    number: int = 0
    count: int = 1
    twin: np.ndarray | None = None


class Cutter:
    """Cuts one model's texts.

    Args:
        objective: What the pieces will be scored by, or None if they are only read.
        whole: Make one piece of each text.

    Attributes:
        window: The most tokens in a piece.
        special: The ids that are no part of any text.
    """

    def __init__(
        self, backend: Backend, data: Texts, max_tokens: int | None, objective: str | None, whole: bool
    ) -> None:
        self._backend, self._objective, self._is_whole = backend, objective, whole
        if max_tokens is not None:
            check_count("max_tokens", max_tokens, 4)
        usual = backend.context if whole or isinstance(data, Chats | TokenRows) else DEFAULT_WINDOW
        self.window = min(max_tokens or usual, backend.context)
        self.special: set[int] = set()
        self._opening: list[int] = []
        self._closing: list[int] = []
        if isinstance(data, Chats):
            backend.require_head("Running chats", "causal")
        if isinstance(data, TokenRows) and not backend.has_tokenizer and objective != "masked-LM":
            return
        tokenizer = backend.tokenizer
        if objective == "masked-LM" and tokenizer.mask_token_id is None:
            raise InputError(f"The tokenizer of {backend.name} has no mask token.")
        self.special = set(tokenizer.all_special_ids)
        if backend.head == "causal" or tokenizer.cls_token_id is None:
            self._opening = [bos_id(tokenizer)] if backend.prepends_bos else []
            # T5's tokenizer closes each text, though it opens none.
            self._closing = [tokenizer.eos_token_id] if backend.head == "none" and appends_eos(tokenizer) else []
        else:
            self.special.discard(tokenizer.unk_token_id)  # A decoder's is its end token too, but here it is a word.
            self._opening = [tokenizer.cls_token_id]
            self._closing = [tokenizer.eos_token_id if tokenizer.sep_token_id is None else tokenizer.sep_token_id]

    def pieces(self, data: Texts, sample: int | None, seed: int) -> list[Piece]:
        """The pieces of all the texts, or `sample` of them drawn at random."""
        order = list(range(len(data)))
        if sample is not None:
            random.Random(seed).shuffle(order)
        found: list[Piece] = []
        for done, row in enumerate(order, 1):
            found += self._cut(data, row)
            if sample is not None and done >= sample and len(found) >= 4 * sample:  # Enough to draw from.
                break
        if sample is not None and len(found) > sample:
            found = sorted(random.Random(seed).sample(found, sample), key=lambda piece: piece.example)
        if not found:
            lacking = "no chat has an assistant's turn" if isinstance(data, Chats) else "no text has a token to predict"
            raise InputError(f"There is too little text: {lacking}.")
        return found

    def twins(self, data: Texts, pieces: list[Piece]) -> list[Piece]:
        """For each of some pieces, the same piece of the same row of other data."""
        cut = cache(lambda row: self._cut(data, row))
        for piece in pieces:
            if (count := len(cut(piece.example))) != piece.count:
                raise InputError(
                    f"Text {piece.example} is run as {piece.count} pieces, but its source makes {count}. "
                    "Give texts of like length, or raise max_tokens=."
                )
        return [replace(cut(piece.example)[piece.number], twin=piece.ids) for piece in pieces]

    def _cut(self, data: Texts, row: int) -> list[Piece]:
        if isinstance(data, Chats):
            found = self._chat(data, row)
        elif isinstance(data, TokenRows):
            found = self._given(data, row)
        else:
            texts, pairs = (data.texts, data.pairs) if isinstance(data, Labelled) else (data, None)
            parts = [texts[row]] if pairs is None else [texts[row], pairs[row]]
            found = [self._whole(row, parts)] if self._is_whole else self._text(row, " ".join(parts))
        if self._objective == "masked-LM":
            found = [piece for piece in found if not self.special.issuperset(piece.ids.tolist())]
        for piece in found:
            check_in_vocabulary([[piece.ids.max()]], self._backend.vocab_size, "The texts hold")
        return [replace(piece, number=number, count=len(found)) for number, piece in enumerate(found)]

    def _whole(self, row: int, parts: list[str]) -> Piece:
        encoded = self._backend.tokenizer(*parts, verbose=False)
        ids = encoded["input_ids"]
        if self._opening and ids[:2] == 2 * self._opening:  # The text brought its own.
            ids = ids[1:]
        ids = ids if self._closing else opened(ids, self._opening)
        self._check_fits(len(ids), f"Text {row}", "A label belongs to the whole text, so it cannot be split")
        return Piece(row, _array(ids), sum(encoded.get("token_type_ids", ())))

    def _text(self, row: int, text: str) -> list[Piece]:
        ids = self._backend.tokenizer.encode(text, add_special_tokens=False, verbose=False) if text.strip() else []
        ids = opened(ids, self._opening)[len(self._opening) :]
        if self._closing and ids[-1:] == self._closing:
            ids = ids[:-1]
        return self._split(row, ids, self._opening, self._closing)

    def _given(self, data: TokenRows, row: int) -> list[Piece]:
        ids = data.rows[row]
        check_in_vocabulary([[0, *ids]], self._backend.vocab_size, f"Row {row} holds")
        if data.may_be_padded and self._backend.has_tokenizer and len(data) > 1:
            ids = self._without_padding(data, row)
        opening = self._opening if ids[:1] == self._opening else []
        closing = self._closing if ids[-1:] == self._closing else []
        return self._split(row, ids[len(opening) : len(ids) - len(closing)], opening, closing)

    def _without_padding(self, data: TokenRows, row: int) -> list[int]:
        pad_id, ids = self._backend.tokenizer.pad_token_id, data.rows[row]
        if pad_id not in (ids[0], ids[-1]):
            return ids
        # Padding is only as long as the longest row needs, so that row is the one to set it beside.
        tokens = torch.tensor([ids, min(data.rows, key=lambda other: (other[0] == pad_id) + (other[-1] == pad_id))])
        return tokens[0, mask_from_padding(tokens, pad_id, self._opening == [pad_id])[0]].tolist()

    def _split(self, row: int, ids: list[int], opening: list[int], closing: list[int]) -> list[Piece]:
        room = self.window - len(opening) - len(closing)
        # Nothing predicts a piece's first token, so without an opening one it repeats the last piece's end.
        overlap = int(self._objective == "next-token" and not opening)
        if room <= overlap:
            raise InputError(f"The context of {self._backend.name}, {self.window} tokens, is too short for a text.")
        count = -(-(len(ids) - overlap) // (room - overlap))
        bounds = [(len(ids) - overlap) * piece // max(count, 1) for piece in range(count + 1)]
        return [
            Piece(row, _array([*opening, *ids[start : end + overlap], *closing])) for start, end in pairwise(bounds)
        ]

    def _chat(self, data: Chats, row: int) -> list[Piece]:
        """As many whole exchanges in each piece as fit. One that does not fit the window by itself stays whole."""
        system, waiting = exchanges(data.messages[row])

        def piece_of(some: list[list[Any]]) -> Piece:
            turns = [*system, *(turn for exchange in some for turn in exchange)]
            ids, targets = chat_tokens(self._backend.tokenizer, turns, data.options[row])
            return Piece(row, _array(ids), targets=np.array(targets))

        found = []
        while waiting:
            count, piece = len(waiting), piece_of(waiting)
            if len(piece.ids) > self.window:
                count, piece = 1, piece_of(waiting[:1])
                while count < len(waiting) and len((longer := piece_of(waiting[: count + 1])).ids) <= self.window:
                    count, piece = count + 1, longer
            self._check_fits(len(piece.ids), f"An exchange of chat {row}", "An answer is never cut from its question")
            if self._objective is None or (piece.targets is not None and piece.targets[1:].any()):
                found.append(piece)
            waiting = waiting[count:]
        return found

    def _check_fits(self, length: int, name: str, reason: str) -> None:
        if length > (context := self._backend.context):
            raise InputError(f"{name} takes {length} tokens, but the model takes {context}. {reason}: shorten it.")


def _array(ids: list[int]) -> np.ndarray:
    return np.array(ids, dtype=np.int32)
