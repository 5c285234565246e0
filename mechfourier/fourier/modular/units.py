"""One number for each prompt: a neuron, a direction, what a head writes, or where it attends."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import STREAM_SITES, Point, Positions, as_positions, listed_positions
from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.engine.prompts import PromptBatch, Prompts
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import Backend
from mechfourier.models.hooks import tapped

_DESCRIPTION = "Grid of operands"


class Unit(ABC):
    @abstractmethod
    def read(self, prompts: Prompts, position: Positions) -> tuple[Float[Tensor, " prompt"], str]:
        """Its value on each prompt in float64, and its name."""


@dataclass(frozen=True)
class _Linear(Unit):
    """A weighted sum of the activation at a point."""

    point: Point
    weights: Tensor
    name: str

    def read(self, prompts: Prompts, position: Positions) -> tuple[Tensor, str]:
        return _read(prompts, self.point, position, lambda x: x.flatten(1) @ self.weights), self.name


@dataclass(frozen=True)
class _HeadOutput(Unit):
    """The first principal component of what a head writes."""

    point: Point
    head: int
    written: Float[Tensor, "d_head d_model"]

    def read(self, prompts: Prompts, position: Positions) -> tuple[Tensor, str]:
        # These coordinates have the lengths and angles of what is written, in the head's own few dimensions.
        to_coordinates = torch.linalg.qr(self.written.T).R.T

        def coordinates(z: Tensor) -> Tensor:
            return z.flatten(1).unflatten(1, (-1, len(self.written)))[:, self.head] @ to_coordinates

        outputs = _read(prompts, self.point, position, coordinates)
        name = f"head {self.point.layer}.{self.head}"
        if (outputs - outputs[0]).norm() <= 1e-6 * outputs.norm():  # All that varies is rounding.
            return torch.zeros_like(outputs[:, 0]), name
        scores, sizes, _ = torch.linalg.svd(outputs - outputs.mean(0), full_matrices=False)
        first = scores[:, 0] * sizes[0]
        share = float(sizes[0].square() / sizes.square().sum())
        return first * first[first.abs().argmax()].sign(), f"the first principal component ({share:.0%}) of {name}"


@dataclass(frozen=True)
class _Attention(Unit):
    """A head's attention to one position."""

    layer: int
    head: int
    key: int | str

    def read(self, prompts: Prompts, position: Positions) -> tuple[Tensor, str]:
        backend, (query,) = prompts.backend, listed_positions(position)

        def work(batch: PromptBatch) -> Tally:
            patterns: list[Tensor] = []
            with tapped(backend, backend.tap(Point("pattern", self.layer)), patterns.append):
                batch.run(points=[Point("attn", self.layer)], logits=False)
            queries, keys = ([prompts.index_of(place, row) for row in batch.rows] for place in (query, self.key))
            weights = patterns[-1].cpu()[torch.arange(len(batch.rows)), self.head, queries, keys]
            return Tally(rows={"values": weights.double()})

        # Reading all positions keeps each prompt whole, so that the pattern's axes are its tokens.
        values = prompts.total(work, _DESCRIPTION, positions="all").rows["values"]
        key = self.key if self.key in ("a", "b") else f"position {self.key}"
        return values, f"the attention of head {self.layer}.{self.head} to {key}"


def _read(prompts: Prompts, point: Point, position: Positions, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    def work(batch: PromptBatch) -> Tally:
        return Tally(rows={"values": reduce(batch.run(points=[point], logits=False).states[point].cpu().double())})

    return prompts.total(work, _DESCRIPTION, positions=position).rows["values"]


def unit_of(
    backend: Backend,
    layer: int | None,
    neuron: int | None,
    head: int | None,
    direction: Any,
    attends_to: str | int | None,
    site: str | None,
) -> Unit:
    """The unit that these arguments of `operand_grid` name."""
    given = {"neuron": neuron, "head": head, "direction": direction, "attends_to": attends_to, "site": site}
    named = [name for name, value in given.items() if value is not None]
    allowed = (
        ["neuron"],
        ["head"],
        ["head", "direction"],
        ["head", "attends_to"],
        ["direction"],
        ["direction", "site"],
    )
    if named not in allowed:
        raise InputError(
            "Name one thing to read: neuron=; head=, alone or with direction= or attends_to=; or direction=, alone or "
            f"with site=. This call gives {', '.join(named) or 'none'}."
        )
    layer = backend.n_layers - 1 if layer is None else layer
    check_count("layer", layer, 0, backend.n_layers - 1)
    if neuron is not None:
        point = Point("neuron", layer)
        backend.tap(point)
        check_count("neuron", neuron, 0, backend.units(point) - 1)
        return _Linear(point, (torch.arange(backend.units(point)) == neuron).double(), f"neuron {layer}.{neuron}")
    if head is not None:
        check_count("head", head, 0, backend.n_heads - 1)
        return _head_unit(backend, layer, head, direction, attends_to)
    site = site or "resid"
    check_choice("site", site, (*STREAM_SITES, "embed"))
    (point,) = backend.points([site], layer)
    backend.tap(point)
    where = site if point.layer is None else f"{site} {layer}"
    return _Linear(point, _unit_vector(direction, backend.d_model), f"a direction of {where}")


def _head_unit(backend: Backend, layer: int, head: int, direction: Any, attends_to: str | int | None) -> Unit:
    if attends_to is not None:
        keys = listed_positions(as_positions(attends_to))
        if len(keys) > 1 or keys[0] == "all":
            raise InputError("attends_to= takes one position: 'a', 'b', 'last' or an index.")
        return _Attention(layer, head, keys[0])
    point = Point("head", layer)
    written = backend.projection(point).cpu().double().unflatten(0, (backend.n_heads, -1))
    if direction is None:
        return _HeadOutput(point, head, written[head])
    weights = torch.zeros_like(written[..., 0])
    weights[head] = written[head] @ _unit_vector(direction, backend.d_model)
    return _Linear(point, weights.flatten(), f"a direction of head {layer}.{head}")


def _unit_vector(direction: Any, width: int) -> Float[Tensor, " d_model"]:
    try:
        vector = torch.as_tensor(direction).detach().cpu().double().squeeze()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"direction= takes a vector of {width} numbers, not {type(direction).__name__}.") from error
    if vector.shape != (width,):
        raise InputError(f"direction= has the shape {list(vector.shape)}, but the residual stream is {width} wide.")
    if not (vector.isfinite().all() and vector.any()):
        raise InputError("direction= must be finite, and not zero.")
    return vector / vector.norm()
