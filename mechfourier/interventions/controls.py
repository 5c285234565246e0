"""Random changes that match a real one in what could otherwise explain its effect."""

import hashlib
import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, product
from typing import Any, TypeVar

import torch
from torch import Tensor

from mechfourier.core.edit import Change, Edit, Point
from mechfourier.core.errors import check_count
from mechfourier.models.backends import Backend
from mechfourier.models.precision import widened

DRAWS = 19
"""The fewest draws that can give a p-value of 0.05."""
MAX_DRAWS = 1000

Controls = Mapping[str, Sequence[Change]]
"""For each kind of control, its draws."""
Units = dict[Point, tuple[int, ...]]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Draws:
    """How many draws each control of one analysis gets, and their randomness.

    A draw depends on the seed, its key and its number alone, and so not on what else is in the analysis.
    """

    count: int = DRAWS
    seed: int = 0
    _made: dict[Hashable, list[Any]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_count("controls", self.count, 0, MAX_DRAWS)
        check_count("seed", self.seed, 0)

    def seed_for(self, *key: Hashable) -> int:
        return int.from_bytes(hashlib.sha256(repr((int(self.seed), key)).encode()).digest()[:7])

    def apart(self, number: int) -> "Draws":
        """Draws that are independent of these, and of those with any other number. Number 0 gives these themselves."""
        if number == 0:
            return self
        return self.once(("apart", number), lambda: [Draws(self.count, self.seed_for("apart", number))])[0]

    def each(self, key: Hashable, make: Callable[[torch.Generator], Value]) -> list[Value]:
        """One value for each draw. They are made once for each key."""
        seeds = (self.seed_for(key, number) for number in range(self.count))
        return self.once(key, lambda: [make(torch.Generator().manual_seed(seed)) for seed in seeds])

    def once(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        """What is costly to build from some draws, so that conditions with the same key share it."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def subsets(self, key: Hashable, pool: Sequence[Value], size: int, real: Sequence[Value] = ()) -> list[list[Value]]:
        """Different random subsets of `pool`, none of them `real`. Where fewer exist than draws, all of them.

        A repeat would be no new evidence: among 11 other heads, no p-value can honestly be below 1 in 12.
        """
        return [groups[0] for groups in self.subsets_of_each(key, [(pool, size, real)])]

    def subsets_of_each(
        self, key: Hashable, groups: Sequence[tuple[Sequence[Value], int, Sequence[Value]]]
    ) -> list[list[list[Value]]]:
        """The same for draws that take a subset from each of several (pool, size, real)."""
        rng, taken = random.Random(self.seed_for(key)), {tuple(frozenset(real) for _, _, real in groups)}
        if math.prod(math.comb(len(pool), size) for pool, size, _ in groups) <= 4 * (self.count + 1):
            every = list(product(*(combinations(pool, size) for pool, size, _ in groups)))
            others = [[list(part) for part in draw] for draw in every if tuple(map(frozenset, draw)) not in taken]
            return rng.sample(others, min(self.count, len(others)))
        drawn: list[list[list[Value]]] = []
        while len(drawn) < self.count:
            draw = [rng.sample(pool, size) for pool, size, _ in groups]
            if (name := tuple(map(frozenset, draw))) not in taken:
                taken.add(name)
                drawn.append(draw)
        return drawn


class RandomTurn:
    """A random orthogonal map of vectors of any width, which takes each one to a direction that is close to uniform.

    It flips signs, turns the phases of the Fourier transform, and shuffles, twice over, so it needs no square matrix.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._rounds: dict[Any, list[tuple[Tensor, Tensor, Tensor]]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        key = x.shape[-1], x.device, x.dtype
        if key not in self._rounds:
            generator = torch.Generator().manual_seed(self._seed)
            with torch.inference_mode(False):
                self._rounds[key] = [self._round(x, generator) for _ in range(2)]
        for signs, phases, order in self._rounds[key]:
            x = torch.fft.irfft(torch.fft.rfft(x * signs) * phases, x.shape[-1]).index_select(-1, order)
        return x

    @staticmethod
    def _round(like: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        width = like.shape[-1]
        signs = torch.randint(2, [width], generator=generator) * 2 - 1
        # The spectrum of real noise has uniform phases, and is real where it has to be.
        phases = torch.fft.rfft(torch.randn(width, generator=generator, dtype=torch.float64)).sgn()
        order = torch.randperm(width, generator=generator)
        return signs.to(like), phases.to(like.device, like.dtype.to_complex()), order.to(like.device)


def pushes(edit: Edit, draws: Draws) -> list[Change]:
    """Edits that move each vector exactly as far as `edit` would, in a random direction.

    Each draw turns all the real changes by one rotation, so they keep their lengths and their angles to each other.
    """

    def pushed(turn: RandomTurn, x: Tensor, *where: Any) -> Tensor:
        before = widened(x)
        return before + turn(edit.function(x.clone() if edit.foreign else x, *where) - before)

    turns = [RandomTurn(draws.seed_for("push", edit.points, number)) for number in range(draws.count)]
    return [replace(edit, function=partial(pushed, turn), label="a random push") for turn in turns]


def random_units(backend: Backend, real: Units, draws: Draws, *, alike: bool = False) -> list[Units]:
    """As many random heads or neurons in each layer. With `alike`, a draw takes the same ones in every layer.

    Where one layer has too few sets for the draws, the layers next to it lend theirs.
    """
    points, key = list(real), ("units", *real.items())
    groups = [(range(backend.units(point)), len(real[point]), real[point]) for point in points]
    if len(points) > 1 and not alike:
        return [dict(zip(points, map(tuple, draw), strict=True)) for draw in draws.subsets_of_each(key, groups)]
    drawn = [dict.fromkeys(points, tuple(units)) for units in draws.subsets(key, *groups[0])]
    if len(points) == 1:
        site, own = points[0]
        for layer in sorted(set(backend.layers()) - {own}, key=lambda layer: abs(layer - (own or 0))):
            if len(drawn) < draws.count:
                lent = draws.subsets((key, layer), range(backend.units(Point(site, layer))), groups[0][1])
                drawn += [{Point(site, layer): tuple(units)} for units in lent]
    return drawn[: draws.count]
