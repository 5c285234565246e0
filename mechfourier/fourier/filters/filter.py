"""Interventions in Fourier space: filters that remove components, and steering that turns them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import STREAM_SITES, Edit, Indices, Point, Sites, as_sites
from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.fingerprint import fingerprint
from mechfourier.core.projection import LowRankMap, span
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import ProblemSet
from mechfourier.engine.states import read_activations
from mechfourier.fourier.filters import maps
from mechfourier.fourier.space import Frequencies, NumberSpace
from mechfourier.fourier.transform import CONVENTIONS
from mechfourier.interventions.controls import Controls, Draws, pushes
from mechfourier.interventions.directions import OnDirections, means_of, with_map
from mechfourier.interventions.intervention import present
from mechfourier.models.backends import Backend, backend_of

Chooser = Callable[[NumberSpace], Frequencies]
Holder = Callable[[NumberSpace], maps.Held]


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Filter(OnDirections):
    """Changes each vector so that some components are zero. `low_pass` and its kin build these.

    Its controls are as many random directions, as many random components, and a random push of the same length.

    Args:
        label: What its `repr` calls it.
        choose: A function from the number space to the indices of the components to remove.
        sites: Where to act: one or several of "attn", "mlp", "resid" and "embed".
        layers: The layers to act in, or None for all.
        positions: The tokens to act on: "last", "all", "a", "b", or indices among each row's real tokens.
        convention: How the spectrum is read: "exact" or "paper", as in `fourier_lens`.
        numbers: The number space, or None for the tokenizer's longest run of numbers from 0.
        keep_mean: Problems on which to take the intact model's mean, so that only the deviation from it is filtered.
            None filters the whole vector.
        hold: A function from the number space to the indices of the components that must not change, or to None to
            spare all the others. Without it, each vector goes to the nearest one that lacks the components.
    """

    convention: str
    numbers: Numbers
    _label: str
    _choose: Chooser
    _hold: Holder | None

    def __init__(
        self,
        label: str,
        choose: Chooser,
        sites: Sites,
        layers: Indices | None,
        positions: str | Indices,
        convention: str,
        numbers: Numbers,
        keep_mean: Problems | None,
        *,
        hold: Holder | None = None,
    ) -> None:
        check_choice("convention", convention, CONVENTIONS)
        if keep_mean is not None and not isinstance(keep_mean, Problems):
            raise InputError("keep_mean= takes the problems to average over, such as mf.addition().validation[:256].")
        self._place(as_sites(sites, (*STREAM_SITES, "embed")), layers, positions)
        if keep_mean is not None and self.positions != "last":
            raise InputError("keep_mean= averages the last position, so it needs positions='last'.")
        numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers  # type: ignore[union-attr]
        numbers = list(numbers) if isinstance(numbers, list) else numbers
        self._set(_label=label, _choose=choose, _hold=hold, convention=convention, numbers=numbers, keep_mean=keep_mean)

    def components(self, model: Any) -> list[float]:
        """The components that it acts on. A period between two bins has a fractional index.

        Args:
            model: The decoder whose number space decides the components.
        """
        return list(self._choose(self._space(backend_of(model))))

    def basis(self, model: Any) -> Float[Tensor, "d_model rank"]:
        """Orthonormal columns spanning the directions that it changes, in at least fp32 on the model's device.

        Args:
            model: The decoder whose readout decides the directions.
        """
        backend = backend_of(model)
        space = self._space(backend)
        is_plain = self._held(space) == []
        rows = maps.constraint(space, self._choose(space)) if is_plain else self._checked_map(space).writes
        return span(rows).to(backend.device, torch.promote_types(backend.dtype, torch.float32), copy=True)

    def leakage(self, model: Any, problems: Problems | None = None) -> float:
        """The share of its change to the spectrum, by power, that lands outside the waves that it names.

        Args:
            model: A TransformerLens decoder.
            problems: Measure it on what the model gives for these, at the filter's own places. By default it is that
                of a random vector, which depends on the readout alone.
        """
        backend, vectors = backend_of(model), None
        space = self._space(backend)
        if problems is not None:
            points, means = self._checked_points(backend), means_of(self._bind_in(backend, space))
            dataset = ProblemSet(backend, problems, space.spelling)
            dataset.check_numbers(space.spelling)
            states = read_activations(dataset, points, self.positions)
            vectors = torch.cat([states[point].double() - (means[point] if means else 0) for point in points])
        return maps.leakage(space, self._choose(space), self._checked_map(space), vectors)

    def _describe(self) -> str:
        parts = [self._label]
        if self.convention != "exact":
            parts.append(f"convention={self.convention}")
        if isinstance(self.numbers, list | tuple):
            parts.append(f"numbers=[{len(self.numbers)} tokens #{fingerprint(self.numbers)}]")
        elif self.numbers is not None:
            parts.append(f"numbers={self.numbers}")
        return ", ".join(parts + self._mean_label())

    def _space(self, backend: Backend) -> NumberSpace:
        return NumberSpace(backend, self.numbers, self.convention)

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

    def _removal(self, backend: Backend) -> LowRankMap:
        return self._checked_map(self._space(backend))

    def _bind(self, backend: Backend) -> Edit:
        return self._bind_in(backend, self._space(backend))

    def _bind_in(self, backend: Backend, space: NumberSpace) -> Edit:
        """As `_bind`, in a number space that several filters can share."""
        return self._edit_for(backend, self._checked_map(space), space.spelling)

    def _controls(self, backend: Backend, bound: Edit, draws: Draws) -> Controls:
        general = super()._controls(backend, bound, draws)
        return {
            "directions": general["directions"],
            "components": self._on_random_components(backend, bound, draws),
            "push": general["push"],
        }

    def _on_random_components(self, backend: Backend, bound: Edit, draws: Draws) -> list[Edit]:
        space = NumberSpace(backend, bound.numbers, self.convention)
        chosen, held = [round(k) for k in self._choose(space)], self._held(space)
        pool, key = maps.other_than(space.components, held or []), ("components", space.cycle, tuple(chosen))
        groups = draws.subsets(key, pool, min(len(chosen), len(pool)), chosen)
        same_maps = (key, self._label, repr(held), self.convention, space.spelling)
        drawn = draws.once(same_maps, lambda: [self._map_of(space, group) for group in groups])
        return [with_map(bound, linear, "random components") for linear in drawn]


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Steering(Filter):
    """Turns components' phases so that their waves move along the number line. `steer` builds these."""

    shift: float

    def __init__(self, shift: float, label: str, *arguments: Any, hold: Holder) -> None:
        super().__init__(label, *arguments, hold=hold)
        if "resid" in self.sites and (len(self.sites) > 1 or len(self.layers or ()) > 1):
            raise InputError(
                "The residual carries a turn onward, so turning it in several places would move the answer once for "
                "each. Steer the residual of one layer, or only the modules."
            )
        self._set(shift=shift)

    def _points(self, backend: Backend) -> tuple[Point, ...]:
        return steering_points(backend, self.sites, self.layers)

    def _map_of(self, space: NumberSpace, frequencies: Frequencies) -> LowRankMap:
        return maps.turning(space, frequencies, self.shift, self._held(space))

    def _removal(self, backend: Backend) -> LowRankMap:
        space = self._space(backend)
        return maps.removal(space, self._choose(space), self._held(space))

    def _controls(self, backend: Backend, bound: Edit, draws: Draws) -> Controls:
        return {"components": self._on_random_components(backend, bound, draws), "push": pushes(bound, draws)}


def steering_points(backend: Backend, sites: tuple[str, ...], layers: Indices | None) -> tuple[Point, ...]:
    return backend.points(
        present(backend, sites), backend.n_layers - 1 if layers is None and "resid" in sites else layers
    )
