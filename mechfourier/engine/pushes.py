"""The control that moves each vector as far as a real edit moves it in its own run, in another direction."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from mechfourier.core.edit import Change, Condition, Edit, Point
from mechfourier.models.precision import widened

Moves = dict[tuple[Change, Point], Tensor]
"""What each edit of one run added to the vectors at each of its points."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Push(Edit):
    """Adds what `real` adds, after a `turn`.

    Its own `function` turns what `real` would add to the vector that it meets, which is right only at the first point.
    A removal leaves its later points less to remove, and a push does not, so it would be the harsher change there.
    A batch therefore runs it through `following`.
    """

    real: Edit
    turn: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, real: Edit, turn: Callable[[Tensor], Tensor]) -> "Push":
        def pushed(x: Tensor, *where: Any) -> Tensor:
            return widened(x) + turn(_changed(real, x, *where) - widened(x))

        return replace(cls(**vars(real), real=real, turn=turn), function=pushed, label="a random push")


def noting_moves(real: Condition) -> tuple[Condition, Moves]:
    """A condition that does the same, and the moves that it notes as it runs."""
    moves: Moves = {}

    def noted(edit: Edit, x: Tensor, point: Point, *more: Any) -> Tensor:
        new = _changed(edit, x, point, *more)
        moves[edit, point] = new - widened(x)
        return new

    return [replace(own, function=partial(noted, own)) if isinstance(own, Edit) else own for own in real], moves


def following(find_moves: Callable[[tuple[Change, ...]], Moves]) -> Callable[[Condition], Condition]:
    """A function that makes a condition's pushes follow the real run, whose moves are found on the same pass."""
    moves_under = lru_cache(maxsize=1)(find_moves)  # The draws of one condition come one after another.

    def follow(condition: Condition) -> Condition:
        if sum(len(own.points) for own in condition if isinstance(own, Push)) < 2:
            return condition
        moves = moves_under(tuple(own.real if isinstance(own, Push) else own for own in condition))

        def pushed(push: Push, x: Tensor, point: Point, *_: Any) -> Tensor:
            return widened(x) + push.turn(moves[push.real, point])

        return [replace(own, function=partial(pushed, own)) if isinstance(own, Push) else own for own in condition]

    return follow


def _changed(edit: Edit, x: Tensor, *where: Any) -> Tensor:
    return edit.function(x.clone() if edit.foreign else x, *where)  # A user's function may work in place.
