"""How far a condition moves the vectors that it edits, measured in the pass that scores it."""

from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Change, Condition, Edit, Point


class Meter:
    """Measures one condition on one batch. Run its `condition` in the place of the one given."""

    def __init__(self, condition: Condition) -> None:
        self._squares: dict[tuple[Edit, Point], Tensor] = {}
        self.condition = [step for change in condition for step in self._metered(change)]

    def squares(self, rows: int) -> Float[Tensor, "row 2"]:
        """The squared lengths of the changes and of the vectors met. Only totals matter, so rows share them evenly."""
        total = sum((squares.cpu().double() for squares in self._squares.values()), torch.zeros(2))
        return (total / rows).expand(rows, 2)

    def _metered(self, change: Change) -> list[Change]:
        if not isinstance(change, Edit):
            return [change]
        if change.everywhere:  # Prompts share their earlier tokens, so only the last is each one's own.
            return [replace(change, function=partial(self._only_measured, change), positions="last"), change]
        return [replace(change, function=partial(self._measured, change))]

    def _measured(self, edit: Edit, x: Tensor, point: Point, *more: object) -> Tensor:
        new = edit.function(x.clone() if edit.foreign else x, point, *more)
        if (edit, point) not in self._squares:  # The scoring pass, and not a decoding step.
            self._squares[edit, point] = torch.stack([(x - new).norm(), x.to(new.dtype).norm()]).square()
        return new

    def _only_measured(self, edit: Edit, x: Tensor, point: Point) -> Tensor:
        self._measured(edit, x, point)
        return x
