"""The inputs of a forward pass, and where each of its vectors stands in its own prompt."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechfourier.core.edit import Positions, listed_positions
from mechfourier.core.errors import InputError

SHARED = -1
"""The `example` of a vector in a prefix that several prompts share. It stands at no named or numbered position."""


@dataclass(frozen=True, eq=False)
class Layout:
    """Lets one edit find the same tokens in a padded batch, a cached step or a prefix tree.

    Attributes:
        index: A vector's place among its prompt's real tokens, or -1 for padding.
        length: The length of that prompt. Vectors from the prompt's last token on, generated ones too, are "last".
        example: Which of the user's examples the prompt is. None where the user made the batch.
        operands: Gives the index of the operand "a" or "b" in that prompt, where those can be known.
    """

    index: Int[Tensor, "batch pos"]
    length: Int[Tensor, "batch #pos"]
    example: Int[Tensor, "batch #pos"] | None = None
    operands: Callable[[str], Tensor] | None = None
    _known: dict[Positions, Tensor] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of_mask(cls, attention_mask: Tensor, **more: Any) -> "Layout":
        if attention_mask.ndim != 2:
            raise InputError(
                f"An attention mask with {attention_mask.ndim} axes does not say where each prompt ends. "
                "Pass a [batch, pos] mask, or use positions='all'."
            )
        real = attention_mask.cpu() != 0
        return cls(torch.where(real, real.cumsum(1) - 1, -1), real.sum(1, keepdim=True), **more)

    def slots(self, positions: Positions) -> Int[Tensor, "batch pos"]:
        """For each vector, which of `positions` it stands at, or -1. See `Owners` for how they are numbered."""
        if positions == "all":
            return self.index
        if positions not in self._known:
            with torch.inference_mode(False):
                self._known[positions] = self._find_slots(listed_positions(positions))
        return self._known[positions]

    def select(self, positions: Positions) -> Bool[Tensor, "batch pos"]:
        return self.slots(positions) >= 0

    def _find_slots(self, positions: tuple[int | str, ...]) -> Tensor:
        owned = self.index >= 0
        if self.example is not None:
            owned = owned & (self.example != SHARED)
        slots = torch.full_like(self.index, -1)
        if not owned.any():
            return slots
        if "last" in positions:
            slots = torch.where(self.index >= self.length, len(positions) + self.index - self.length, slots)
        shortest = int(self.length.expand_as(owned)[owned].min())
        for slot, position in reversed(list(enumerate(positions))):
            slots = torch.where(self.index == self._index_of(position, shortest), slot, slots)
        return torch.where(owned, slots, -1)

    def _index_of(self, position: int | str, shortest: int) -> Tensor:
        if position == "last":
            return self.length - 1
        if isinstance(position, str):
            if self.operands is None:
                raise InputError(
                    f"The position {position!r} is known only for problems. Run them with mf.evaluate, mf.sweep or "
                    "mf.activations; or, for your own call of the model, use .hooks(model, problems=...)."
                )
            return self.operands(position)
        check_position(position, shortest)
        return position % self.length.clamp(min=1)


def check_position(position: int, shortest: int) -> None:
    if not -shortest <= position < shortest:
        raise InputError(f"positions= holds {position}, but a prompt has only {shortest} tokens.")


@dataclass(frozen=True)
class Pass:
    """The inputs of a forward pass.

    Attributes:
        main: Token ids, pixels or samples.
        options: The model's other arguments, such as `attention_mask`.
        layout: Where each vector stands in its prompt. None where every position is real, as in an image.
        scored: The positions whose logits are wanted, as a boolean [batch, pos]. None wants the output as it is.
        shortcuts: The pass may stop early, and unembed only the scored positions.
        examples: Which of the user's examples each row is, where rows are whole examples.
    """

    main: Tensor
    options: dict[str, Any] = field(default_factory=dict)
    layout: Layout | None = None
    scored: Tensor | None = None
    shortcuts: bool = False
    examples: Tensor | None = None

    def layout_for(self, x: Tensor) -> Layout:
        """The layout, or that of activations like `x` with no padding."""
        if self.layout is not None:
            return self.layout
        if self.examples is None:
            return Layout.of_mask(torch.ones(len(self.main), x.shape[1]))
        return Layout.of_mask(torch.ones(len(self.examples), x.shape[1]), example=self.examples[:, None])

    def repeated(self, copies: int) -> "Pass":
        """The batch several times over. The layout and the examples still describe one copy."""
        if copies == 1:
            return self

        def repeat(value: Any) -> Any:
            return torch.cat([value] * copies) if isinstance(value, Tensor) else value

        options = {name: repeat(value) for name, value in self.options.items()}
        return replace(self, main=repeat(self.main), options=options, scored=repeat(self.scored))


def mask_from_padding(tokens: Int[Tensor, "batch pos"], pad_id: int | None, keeps_bos: bool) -> Tensor:
    """The likeliest mask of a batch of tokens that came without one.

    `keeps_bos` says that rows start with a BOS token that is also the padding token.
    """
    real = tokens != pad_id if pad_id is not None and len(tokens) > 1 else torch.ones_like(tokens, dtype=torch.bool)
    started, unfinished = real.cumsum(1) > 0, real.flip(1).cumsum(1).flip(1) > 0
    if keeps_bos:
        started = torch.cat([started[:, 1:], started[:, -1:]], dim=1)
    mask = started & unfinished
    # Padding is only as long as the longest row needs, so columns that no row fills hold real tokens.
    return mask | ~mask.any(0) | ~mask.any(1, keepdim=True)
