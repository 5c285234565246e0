"""Where each vector of a batch stands in its own prompt."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechfourier.core.edit import Positions
from mechfourier.core.errors import InputError


@dataclass(frozen=True)
class Layout:
    """Lets one edit find the same tokens in a padded batch, a cached step or a prefix tree.

    Attributes:
        index: A vector's place among its prompt's real tokens, or -1 for padding.
        length: The length of that prompt. Vectors from the prompt's last token on, generated ones too, are "last".
    """

    index: Int[Tensor, "batch pos"]
    length: Int[Tensor, "batch #pos"]

    @classmethod
    def of_mask(cls, attention_mask: Tensor) -> "Layout":
        if attention_mask.ndim != 2:
            raise InputError(
                f"An attention mask with {attention_mask.ndim} axes does not say where each prompt ends. "
                "Pass a [batch, pos] mask, or use positions='all'."
            )
        real = attention_mask != 0
        return cls(torch.where(real, real.cumsum(1) - 1, -1), real.sum(1, keepdim=True))

    def select(self, positions: Positions, width: int) -> Bool[Tensor, "batch pos"]:
        """Which of the final `width` columns hold these positions. Earlier columns are in a key-value cache."""
        if positions == "all":
            chosen = self.index >= 0
        elif positions == "last":
            chosen = self.index >= self.length - 1
        else:
            shortest = int(self.length.min())
            if missing := [position for position in positions if not -shortest <= position < shortest]:
                raise InputError(f"positions= holds {missing[0]}, but a prompt has only {shortest} tokens.")
            chosen = torch.stack([self.index == position % self.length for position in positions]).any(0)
        return (chosen & (self.index >= 0))[:, -width:]


def mask_from_padding(tokens: Int[Tensor, "batch pos"], pad_id: int | None, keeps_bos: bool) -> Tensor:
    """The mask of a batch that came without one, as `model(["a", "b c"])` does.

    `keeps_bos` says that rows start with a BOS token that is also the padding token.
    """
    real = tokens != pad_id if pad_id is not None and len(tokens) > 1 else torch.ones_like(tokens, dtype=torch.bool)
    started, unfinished = real.cumsum(1) > 0, real.flip(1).cumsum(1).flip(1) > 0
    if keeps_bos:
        started = torch.cat([started[:, 1:], started[:, -1:]], dim=1)
    mask = started & unfinished
    # Padding is only as long as the longest row needs, so columns that no row fills hold real tokens.
    return mask | ~mask.any(0) | ~mask.any(1, keepdim=True)
