"""Random changes that match a real one in what could otherwise explain its effect."""

import hashlib
import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from mechfourier.core.edit import Change, Edit, Point
from mechfourier.core.errors import check_count
from mechfourier.core.projection import LowRankMap, random_projection
from mechfourier.core.verdicts import check_controls
from mechfourier.engine.pushes import Push
from mechfourier.models.backends import Parts

Controls = Mapping[str, Sequence[Change]]
"""For each kind of control, its draws."""
Units = dict[Point, tuple[int, ...]]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Draws:
    """The randomness of one analysis's controls. `Study.draws` makes it, and a `Trial`'s controls are given it.

    A draw depends on the seed, its key and its number alone: not on how many there are, or on what else is tested.

    Attributes:
        count: How many draws each control gets.
        seed: Fixes them all.
    """

    count: int
    seed: int = 0
    _drawn: dict[Hashable, list[Any]] = field(default_factory=dict, repr=False, compare=False)
    _made: dict[Hashable, list[Any]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_controls(self.count)
        check_count("seed", self.seed, 0)

    def up_to(self, count: int) -> "Draws":
        """The same draws, and more after them.

        Args:
            count: How many in all.
        """
        return Draws(count, self.seed, self._drawn)

    def seed_for(self, *key: Hashable) -> int:
        """A seed of its own for each key.

        Args:
            *key: What the randomness is for.
        """
        return int.from_bytes(hashlib.sha256(repr((int(self.seed), key)).encode()).digest()[:7])

    def apart(self, number: int) -> "Draws":
        """Draws that are independent of these.

        Args:
            number: Each gives others, and 0 gives these themselves.
        """
        if number == 0:
            return self
        return self.once(("apart", number), lambda: [Draws(self.count, self.seed_for("apart", number), self._drawn)])[0]

    def each(self, key: Hashable, make: Callable[[torch.Generator], Value]) -> list[Value]:
        """One value for each draw.

        Args:
            key: What is drawn. The same key gives the same values, which are made once.
            make: Makes one value from a seeded generator.
        """
        values = self._drawn.setdefault((self.seed, key), [])
        seeds = [self.seed_for(key, number) for number in range(len(values), self.count)]
        values += [make(torch.Generator().manual_seed(seed)) for seed in seeds]
        return values[: self.count]

    def once(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        """Something that is built from the draws. Conditions that share it also share its runs of the model.

        Args:
            key: What is built.
            make: Builds it, the first time that it is asked for.
        """
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def subsets(self, key: Hashable, pool: Sequence[Value], size: int, real: Sequence[Value] = ()) -> list[list[Value]]:
        """Different random subsets, or all where fewer exist than draws. A repeat would be no new evidence.

        Args:
            key: What is drawn.
            pool: What to draw from.
            size: How many are in a subset.
            real: The subset that is tested, which is never drawn.
        """
        return [groups[0] for groups in self.subsets_of_each(key, [(pool, size, real)])]

    def directions(self, width: int, rank: int) -> list[LowRankMap]:
        """Projections that each remove some uniformly random directions.

        Args:
            width: The vectors' width.
            rank: How many directions.
        """
        return self.each(("directions", width, rank), lambda generator: random_projection(width, rank, generator))

    def pushes(self, edit: Edit) -> list[Change]:
        """Edits that move each vector exactly as far as the real one would, in a random direction.

        Each draw turns all the real changes by one rotation, so they keep their lengths and their angles to each other.

        Args:
            edit: The real change, as `Study.bind` gives it.
        """

        seeds = (self.seed_for("push", edit.points, number) for number in range(self.count))
        return [Push.of(edit, RandomTurn(seed)) for seed in seeds]

    def units(self, parts: Parts, real: Units, *, alike: bool = False) -> list[Units]:
        """As many random heads or neurons in each layer. Where one layer has too few, those next to it lend theirs.

        Args:
            parts: The study's `parts`.
            real: The units that are tested, at each (site, layer).
            alike: A draw takes the same ones in every layer.
        """
        points, key = list(real), ("units", *real.items())
        groups = [(range(parts.units(point)), len(real[point]), real[point]) for point in points]
        if len(points) > 1 and not alike:
            return [dict(zip(points, map(tuple, draw), strict=True)) for draw in self.subsets_of_each(key, groups)]
        drawn = [dict.fromkeys(points, tuple(units)) for units in self.subsets(key, *groups[0])]
        if len(points) == 1:
            site, own = points[0]
            for layer in sorted(set(parts.layers()) - {own}, key=lambda layer: abs(layer - (own or 0))):
                if len(drawn) < self.count:
                    lent = self.subsets((key, layer), range(parts.units(Point(site, layer))), groups[0][1])
                    drawn += [{Point(site, layer): tuple(units)} for units in lent]
        return drawn[: self.count]

    def subsets_of_each(
        self, key: Hashable, groups: Sequence[tuple[Sequence[Value], int, Sequence[Value]]]
    ) -> list[list[list[Value]]]:
        """Different draws that each take a subset from several pools.

        Args:
            key: What is drawn.
            groups: Each pool as (pool, size, real), as `subsets` takes them.
        """
        rng, taken = random.Random(self.seed_for(key)), {tuple(frozenset(real) for _, _, real in groups)}
        can_draw_real = all(len(set(real)) == size and set(real) <= set(pool) for pool, size, real in groups)
        others = math.prod(math.comb(len(set(pool)), size) for pool, size, _ in groups) - can_draw_real
        drawn: list[list[list[Value]]] = []
        while len(drawn) < min(self.count, others):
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
