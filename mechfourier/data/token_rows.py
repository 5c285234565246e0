"""Texts that are given as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from mechfourier.core.errors import InputError


@dataclass(frozen=True, repr=False)
class TokenRows:
    """Rows of ids, which are run as they are.

    Attributes:
        may_be_padded: They came as one array with no mask, so only the model can tell what is padding.
    """

    rows: list[list[int]]
    may_be_padded: bool = False

    @classmethod
    def of(cls, tokens: Any, masks: Any = None) -> "TokenRows":
        rows = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
        if rows and _is_id(rows[0]):  # One text.
            rows, masks = [rows], None if masks is None else [masks]
        rows = [as_ids(ids, f"Row {row} of the tokens") for row, ids in enumerate(rows)]
        if masks is None:
            return cls(rows, may_be_padded=len(set(map(len, rows))) == 1)
        masks = [mask.tolist() if hasattr(mask, "tolist") else mask for mask in masks]
        if list(map(len, masks)) != list(map(len, rows)):
            raise InputError("The attention mask and the token ids differ in shape.")
        return cls([[i for i, is_real in zip(*pair, strict=True) if is_real] for pair in zip(rows, masks, strict=True)])

    def __len__(self) -> int:
        return len(self.rows)


def as_ids(given: Any, name: str) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, Sequence) or not ids or not all(_is_id(token) for token in ids):
        raise InputError(f"{name} is {brief(ids)}, but must be a list of token ids: whole numbers from 0.")
    return [int(token) for token in ids]


def _is_id(token: Any) -> bool:
    return hasattr(token, "__index__") and not isinstance(token, bool) and not getattr(token, "ndim", 0) and token >= 0
