"""Interventions in Fourier space: filters that remove components, and steering that turns them."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import STREAM_SITES, Edit, Indices, Point, Sites, as_sites
from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.fingerprint import fingerprint
from mechfourier.core.projection import LowRankMap, span
from mechfourier.data import Problems
from mechfourier.fourier.filters import maps
from mechfourier.fourier.space import Frequencies, NumberLine, NumberSpace
from mechfourier.fourier.transform import CONVENTIONS
from mechfourier.interventions import MODULES, OnDirections
from mechfourier.study import Draws, Numbers, Parts, Spelling, Study

_ENOUGH_APART = 39

Controls = Mapping[str, Sequence[Any]]
Means = Problems | dict[Point, Tensor] | None
Chooser = Callable[[NumberLine], Frequencies]
Holder = Callable[[NumberLine], maps.Held]


class FilterOptions(TypedDict, total=False):
    """What every named filter hands on to `Filter`, which describes them and has their defaults."""

    sites: Sites
    layers: Indices | None
    positions: str | Indices
    convention: str
    numbers: Numbers
    keep_mean: Means


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Filter(OnDirections):
    """Changes each vector so that some components are zero. `low_pass` and its kin build these.

    Its controls are as many random directions, as many random components, and a random push of the same length.

    Args:
        label: What its `repr` calls it.
        choose: A function from the number space to the indices of the components to remove.
        sites: Where to act: one or several of "attn", "mlp", "resid" and "embed".
        layers: The layers to act in. By default, all.
        positions: The tokens to act on: "last", "all", "a", "b", or indices among each row's real tokens.
        convention: "exact" reads through the model's own final norm, on an orthonormal basis. "paper" uses the raw
            unembedding and the basis of Zhou et al.
        numbers: The number space: a count, a range or a list of tokens. By default, the tokenizer's longest run of
            numbers from 0.
        keep_mean: Problems on which to take the intact model's mean, or what `Study.mean` returned. Only the deviation
            from that mean is then filtered. It needs `positions="last"`.
        hold: A function from the number space to the indices of the components that must not change, or to None to
            spare all the others. Without it, each vector goes to the nearest one that lacks the components.
    """

    convention: str
    numbers: Numbers
    _label: str
    _choose: Chooser
    _hold: Holder | None
    _rivals: Frequencies
    _fixed_space: NumberSpace | None

    def __init__(
        self,
        label: str,
        choose: Chooser,
        sites: Sites = MODULES,
        layers: Indices | None = None,
        positions: str | Indices = "last",
        convention: str = "exact",
        numbers: Numbers = None,
        keep_mean: Means = None,
        *,
        hold: Holder | None = None,
    ) -> None:
        check_choice("convention", convention, CONVENTIONS)
        self._keep(keep_mean)
        self._place(as_sites(sites, (*STREAM_SITES, "embed")), layers, positions)
        if keep_mean is not None and self.positions != "last":
            raise InputError("keep_mean= averages the last position, so it needs positions='last'.")
        numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers  # type: ignore[union-attr]
        numbers = list(numbers) if isinstance(numbers, list) else numbers
        self._set(_label=label, _choose=choose, _hold=hold, convention=convention, numbers=numbers)
        self._set(_rivals=(), _fixed_space=None)

    def components(self, model: Any) -> list[float]:
        """The components that it acts on. A period between two bins has a fractional index.

        Args:
            model: The decoder whose number space decides the components.
        """
        return list(self._choose(self._space(Study(model))))

    def basis(self, model: Any) -> Float[Tensor, "d_model rank"]:
        """Orthonormal columns spanning the directions that it changes, in at least fp32 on the model's device.

        Args:
            model: The decoder whose readout decides the directions.
        """
        study = Study(model)
        space, parts = self._space(study), study.parts
        is_plain = self._held(space) == []
        rows = maps.constraint(space, self._choose(space)) if is_plain else self._checked_map(space).writes
        return span(rows).to(parts.device, torch.promote_types(parts.dtype, torch.float32), copy=True)

    def leakage(self, model: Any, problems: Problems | None = None) -> float:
        """The share of its change to the spectrum, by power, that lands outside the waves that it names.

        Args:
            model: A TransformerLens decoder.
            problems: Measure it on what the model gives for these, at the filter's own places. By default it is that
                of a random vector, which depends on the readout alone.
        """
        study, vectors = Study(model, problems), None
        space = self._space(study)
        if problems is not None:
            points: Any = self._checked_points(study.parts)
            states = Study(model, problems, space.spelling).activations(sites=points, positions=self.positions)
            means = self._means(study.parts, space.spelling)
            vectors = torch.cat([x.double() - (means[point] if means else 0) for point, x in states.items()])
        return maps.leakage(space, self._choose(space), self._checked_map(space), vectors)

    def _within(self, space: NumberSpace | None, rivals: Frequencies = ()) -> Self:
        """The same filter for one analysis, whose space it shares: building that costs more than a narrow filter does.

        With `rivals` it is one of several under test. Its controls are then a push, and waves that none of them is.
        """
        own = copy.copy(self)
        own._set(_fixed_space=space, _rivals=rivals)
        return own

    def _rank_and_leakage(self, space: NumberSpace) -> tuple[int, float]:
        linear = self._checked_map(space)
        return linear.rank, maps.leakage(space, self._choose(space), linear)

    def describe(self) -> str:
        parts = [self._label]
        if self.convention != "exact":
            parts.append(f"convention={self.convention}")
        if isinstance(self.numbers, list | tuple):
            parts.append(f"numbers=[{len(self.numbers)} tokens #{fingerprint(self.numbers)}]")
        elif self.numbers is not None:
            parts.append(f"numbers={self.numbers}")
        return ", ".join(parts + self._mean_label())

    def _space(self, study: Study) -> NumberSpace:
        study = study if self.numbers is None else Study(study.model, numbers=self.numbers)
        return self._fixed_space or NumberSpace(study, self.convention)

    def _held(self, space: NumberSpace) -> maps.Held:
        held = [] if self._hold is None else self._hold(space)
        return None if held is None else maps.other_than(held, self._choose(space))

    def _map_of(self, space: NumberSpace, frequencies: Frequencies) -> LowRankMap:
        """What it would do to these waves."""
        return maps.removal(space, frequencies, self._held(space))

    def _checked_map(self, space: NumberSpace) -> LowRankMap:
        if not maps.can_hold(space, self._choose(space), self._held(space)):
            raise InputError(
                f"{self!r} cannot be built: in this model the held waves are read from almost the same directions as "
                "the removed ones. Hold fewer."
            )
        return self._map_of(space, self._choose(space))

    def _removal(self, parts: Parts) -> LowRankMap:
        return self._checked_map(self._space(Study(parts.model)))

    def bind(self, parts: Parts) -> Edit:
        space = self._space(Study(parts.model))
        return self._edit_for(parts, self._checked_map(space), space.spelling)

    def controls(self, parts: Parts, bound: Edit, draws: Draws) -> Controls:
        own: Controls = {"components": self._on_random_components(parts, bound, draws), "push": draws.pushes(bound)}
        return own if self._rivals else {"directions": super().controls(parts, bound, draws)["directions"], **own}

    def _on_random_components(self, parts: Parts, bound: Edit, draws: Draws) -> list[Edit]:
        space = self._space(Study(parts.model, numbers=bound.numbers))
        chosen, held = [round(k) for k in self._choose(space)], self._held(space)
        if self._rivals:
            groups = other_components(space, [*self._rivals, *(held or ())], len(chosen), draws)
        else:
            pool = maps.other_than(space.components, held or ())
            groups = draws.subsets(
                ("components", space.cycle, tuple(chosen)), pool, min(len(chosen), len(pool)), chosen
            )
        # Filters that would do the same to the same waves share the maps, and in the same places the runs too.
        action = repr((groups, held, getattr(self, "shift", None), self.convention, space.spelling))
        drawn = draws.once(action, lambda: [self._map_of(space, group) for group in groups])
        place = bound.points, bound.positions, *self._mean_label()
        return draws.once((action, place), lambda: [self._remapped(bound, own, "random components") for own in drawn])


def other_components(space: NumberLine, avoided: Frequencies, size: int, draws: Draws) -> list[list[int]]:
    """Different random groups of other components. Where enough are left, they avoid the neighbours too."""
    rest = [k for k in space.components if all(abs(k - other) >= 1 for other in avoided)]
    apart = [k for k in rest if all(abs(k - other) > 1 for other in avoided)]
    pool = apart if math.comb(len(apart), size) >= _ENOUGH_APART else rest
    return draws.subsets("other components", pool, min(size, len(pool))) if pool else []


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Steering(Filter):
    """Turns components' phases so that their waves move along the number line. `steer` builds these."""

    shift: float

    def __init__(self, shift: float, label: str, choose: Chooser, sites: Sites = "resid", **options: Any) -> None:
        super().__init__(label, choose, sites, **options)
        if "resid" in self.sites and (len(self.sites) > 1 or len(self.layers or ()) > 1):
            raise InputError(
                "The residual carries a turn onward, so turning it in several places would move the answer once for "
                "each. Steer the residual of one layer, or only the modules."
            )
        self._set(shift=shift)

    def follows(self, predicted: Tensor, answers: Tensor, numbers: Spelling) -> Tensor:
        """Which predictions are at the answer plus the shift, as far as the turned waves can tell numbers apart.

        Args:
            predicted: The predicted numbers.
            answers: The right ones.
            numbers: The number space.
        """
        line = NumberLine(numbers, self.convention)
        repeats = math.gcd(line.cycle, *(k if isinstance(k, int) else 1 for k in self._choose(line)))
        return (predicted - answers - self.shift) % (line.cycle // repeats) == 0

    def _points(self, parts: Parts) -> tuple[Point, ...]:
        points = super()._points(parts)
        return points[-1:] if "resid" in self.sites else points

    def _map_of(self, space: NumberSpace, frequencies: Frequencies) -> LowRankMap:
        return maps.turning(space, frequencies, self.shift, self._held(space))

    def _removal(self, parts: Parts) -> LowRankMap:
        space = self._space(Study(parts.model))
        return maps.removal(space, self._choose(space), self._held(space))

    def controls(self, parts: Parts, bound: Edit, draws: Draws) -> Controls:
        waves = self._choose(NumberLine(bound.numbers, self.convention))
        return Filter.controls(self._within(self._fixed_space, waves), parts, bound, draws)
