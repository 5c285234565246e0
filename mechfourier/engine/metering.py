"""How far a condition moves the vectors that it edits, measured in the pass that scores it."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Change, Condition, Edit, Point

_Squares = dict[tuple[Edit, Point], Tensor]


class Meter:
    """Measures one condition on one batch. Run its `condition` in the place of the one given."""

    def __init__(self, condition: Condition) -> None:
        self._squares: _Squares = {}
        self.condition = [step for change in condition for step in _metered(self._squares, change)]

    def squares(self, rows: int) -> Float[Tensor, "row 2"]:
        """The squared lengths of the changes and of the vectors met. Only totals matter, so rows share them evenly."""
        total = sum((squares.cpu().double() for squares in self._squares.values()), torch.zeros(2))
        return (total / rows).expand(rows, 2)


def _metered(squares: _Squares, change: Change) -> list[Change]:
    if not isinstance(change, Edit):
        return [change]

    def measured(x: Tensor, point: Point, *more: object) -> Tensor:
        new = change.function(x.clone() if change.foreign else x, point, *more)
        if (change, point) not in squares:  # The scoring pass, and not a decoding step.
            squares[change, point] = torch.stack([(x - new).norm(), x.to(new.dtype).norm()]).square()
        return new

    def only_measured(x: Tensor, point: Point) -> Tensor:
        measured(x, point)
        return x

    if change.everywhere:  # Prompts share their earlier tokens, so only the last is each one's own.
        return [replace(change, function=only_measured, positions="last"), change]
    return [replace(change, function=measured)]
