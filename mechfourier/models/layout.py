"""The inputs of a forward pass, and where each of its vectors stands in its own prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechfourier.core.edit import ByRow, Owners, Position, Positions, listed_positions
from mechfourier.core.errors import InputError

Value = TypeVar("Value")
SHARED = -1
"""The `example` of a vector in a prefix that several prompts share. It stands at no named or numbered position."""


@dataclass(frozen=True, eq=False)
class Known:
    """What is known about the rows of a batch, beyond their lengths.

    Attributes:
        indices: For each row, where a named position stands, or one that differs by row.
        paired: What the sources of patches gave for the batch.
        last_tokens: In a call of the user's, the token that each prompt ends with.
    """

    indices: Callable[[Position], Sequence[Sequence[int]]] | None = None
    paired: dict[Any, Any] = field(default_factory=dict)
    last_tokens: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Layout:
    """Lets one edit find the same tokens in a padded batch, a cached step or a prefix tree.

    Attributes:
        index: A vector's place among its prompt's real tokens, or -1 for padding.
        length: The length of that prompt. Vectors from the prompt's last token on, generated ones too, are "last".
        example: Which of the user's examples the prompt is. None where the user made the batch.
        owner: Which row of the batch the prompt is, where a row of the pass holds several.
        gap: How many tokens after the prompt are only the space before its answer.
    """

    index: Int[Tensor, "batch pos"]
    length: Int[Tensor, "batch #pos"]
    example: Int[Tensor, "batch #pos"] | None = None
    owner: Int[Tensor, "batch pos"] | None = None
    gap: Int[Tensor, "batch #pos"] | None = None
    known: Known = field(default_factory=Known)
    _memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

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
        return self.index if positions == "all" else self.once((positions,), lambda: self._find_slots(positions))

    def select(self, positions: Positions) -> Bool[Tensor, "batch pos"]:
        """The vectors that are read. Before a gap, "last" is read only where the answer itself is predicted."""
        slots, listed = self.slots(positions), listed_positions(positions)
        if self.gap is None or "last" not in listed:
            return slots >= 0
        others = tuple(position for position in listed if position != "last")
        return (slots >= 0) & ((self.index >= self.length - 1 + self.gap) | (self.slots(others) >= 0))

    def owners(self, positions: Positions, columns: int | None = None) -> Owners:
        """Whose the vectors are that an edit reaches in the last so many columns; by default, those that are read."""

        def find() -> Owners:
            slots, width = self.slots(positions), self.index.shape[1]
            chosen = (
                self.select(positions) if columns is None else (slots >= 0) & (torch.arange(width) >= width - columns)
            )
            examples = self._rows if self.example is None else self.example
            parts = (examples, self._rows, self.index, slots, self.index < self.length)
            examples, rows, indices, slots, in_prompt = (part.expand_as(chosen)[chosen] for part in parts)
            return Owners(examples, rows, indices, slots, in_prompt, self.known.paired)

        return self.once((positions, columns), find)

    def once(self, key: Any, make: Callable[[], Value]) -> Value:
        """What every layer and condition would otherwise work out again."""
        if key not in self._memo:
            with torch.inference_mode(False):
                self._memo[key] = make()
        return self._memo[key]

    @property
    def _rows(self) -> Tensor:
        return torch.arange(len(self.index))[:, None] if self.owner is None else self.owner

    def _find_slots(self, positions: Positions) -> Tensor:
        listed, owned = listed_positions(positions), self.index >= 0
        if self.example is not None:
            owned = owned & (self.example != SHARED)
        slots = torch.full_like(self.index, -1)
        if not owned.any():
            return slots
        for number, position in reversed(list(enumerate(listed))):
            counts = self._counts(position, owned)
            slots = torch.where(owned & (counts >= 0), number + len(listed) * counts, slots)
        return slots

    def _counts(self, position: Position, owned: Tensor) -> Tensor:
        """Which of a position's tokens each vector is, counting from 0. It is negative for all other vectors."""
        if position == "last":
            return self.index - self.length + 1
        if isinstance(position, int):
            check_position(position, int(self.length.expand_as(owned)[owned].min()))
            return (self.index == position % self.length.clamp(min=1)).long() - 1
        by_row = [torch.tensor([*indices, -1]) for indices in self._indices(position)]
        is_it = pad_sequence(by_row, batch_first=True, padding_value=-1)[self._rows] == self.index[..., None]
        return torch.where(is_it.any(-1), is_it.byte().argmax(-1), -1)

    def _indices(self, position: Position) -> Sequence[Sequence[int]]:
        if self.known.indices is not None:
            return self.known.indices(position)
        if not isinstance(position, ByRow):
            raise unknown_position(position)
        lengths = self.length[:, 0].tolist()
        return [own_indices(position, row, len(lengths), length) for row, length in enumerate(lengths)]


def ending_in(layout: Layout, tokens: Any) -> Layout:
    """The layout of a user's call, told which token each prompt ends with if the call holds them all."""
    if not isinstance(tokens, Tensor) or tokens.shape != layout.index.shape:
        return layout
    last = (layout.index == layout.length - 1).byte().argmax(1, keepdim=True)
    return replace(layout, known=Known(last_tokens=tokens.cpu().gather(1, last)[:, 0]))


def own_indices(position: ByRow, example: int, examples: int, length: int) -> list[int]:
    """One example's indices, counted from its start."""
    if len(position.indices) != examples:
        raise InputError(
            f"positions= gives a list for each of {len(position.indices):,} rows, but there are {examples:,}. "
            "For the same positions in every row, give one flat list."
        )
    for index in position.indices[example]:
        check_position(index, length)
    return [index % length for index in position.indices[example]]


def unknown_position(position: Position) -> InputError:
    return InputError(
        f"The position {getattr(position, 'name', position)!r} is known only for problems that have it: other data "
        "takes 'last', 'all' or indices. Run problems with mf.evaluate, mf.sweep or mf.activations; or, for your own "
        "call of the model, use .hooks(model, problems=...)."
    )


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
        known: What is known of the rows, where there is no layout to say so.
    """

    main: Tensor
    options: dict[str, Any] = field(default_factory=dict)
    layout: Layout | None = None
    scored: Tensor | None = None
    shortcuts: bool = False
    examples: Tensor | None = None
    known: Known = field(default_factory=Known)

    def layout_for(self, x: Tensor) -> Layout:
        """The layout, or that of activations like `x` with no padding."""
        if self.layout is not None:
            return self.layout
        if self.examples is None:
            return Layout.of_mask(torch.ones(len(self.main), x.shape[1]))
        mask = torch.ones(len(self.examples), x.shape[1])
        return Layout.of_mask(mask, example=self.examples[:, None], known=self.known)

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
