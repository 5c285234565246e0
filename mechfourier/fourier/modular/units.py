"""One number for each prompt: a neuron, a direction, what a head writes, or where it attends."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import STREAM_SITES, Point, Positions
from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.fourier.arguments import one_position
from mechfourier.study import Batch, Study, Tally

_ALLOWED = (["neuron"], ["head"], ["head", "direction"], ["head", "attends_to"], ["direction"], ["direction", "site"])


def read_unit(study: Study, position: Positions, layer: int | None, **unit: Any) -> tuple[Float[Tensor, " row"], str]:
    """The value on each prompt, in float64, and the name, of the unit that these arguments of `operand_grid` give."""
    if (named := [name for name, value in unit.items() if value is not None]) not in _ALLOWED:
        raise InputError(
            "Name one thing to read: neuron=; head=, alone or with direction= or attends_to=; or direction=, alone or "
            f"with site=. This call gives {', '.join(named) or 'none'}."
        )
    parts, neuron, head = study.parts, unit["neuron"], unit["head"]
    layer = parts.n_layers - 1 if layer is None else layer
    check_count("layer", layer, 0, parts.n_layers - 1)
    direction: Any = None if unit["direction"] is None else _unit_vector(unit["direction"], parts.d_model)

    def read(point: Point, reduce: Callable[[Tensor, Batch], Tensor]) -> Tensor:
        def values(batch: Batch) -> Tally:
            return Tally(rows={"values": reduce(batch[point].cpu().double(), batch)})

        return study.total(values, sites=[point], positions=position, label="Grid of operands").rows["values"]

    if neuron is not None:
        parts.tap(point := Point("neuron", layer))
        check_count("neuron", neuron, 0, parts.units(point) - 1)
        return read(point, lambda x, _: x[:, neuron]), f"neuron {layer}.{neuron}"
    if head is None:
        check_choice("site", site := unit["site"] or "resid", (*STREAM_SITES, "embed"))
        (point,) = parts.points([site], layer)
        where = site if point.layer is None else f"{site} {layer}"
        return read(point, lambda x, _: x @ direction), f"a direction of {where}"

    check_count("head", head, 0, parts.n_heads - 1)
    name = f"head {layer}.{head}"
    if (key := unit["attends_to"]) is not None:
        keys = torch.tensor(
            study.activations(sites="embed", positions=one_position("attends_to", key)).index["position"]
        )
        weights = read(Point("pattern", layer), lambda x, batch: x[range(len(x)), head, keys[batch.rows]])
        return weights, f"the attention of {name} to {key if key in ('a', 'b') else f'position {key}'}"
    written = parts.projection(Point("head", layer)).cpu().double().unflatten(0, (parts.n_heads, -1))[head]
    outputs = read(Point("head", layer), lambda x, _: x[:, head])
    if direction is not None:
        return outputs @ (written @ direction), f"a direction of {name}"
    # These coordinates have the lengths and angles of what is written, in the head's own few dimensions.
    return _first_component(outputs @ torch.linalg.qr(written.T).R.T, name)


def _first_component(outputs: Float[Tensor, "row width"], name: str) -> tuple[Float[Tensor, " row"], str]:
    if (outputs - outputs[0]).norm() <= 1e-6 * outputs.norm():  # All that varies is rounding.
        return torch.zeros_like(outputs[:, 0]), name
    scores, sizes, _ = torch.linalg.svd(outputs - outputs.mean(0), full_matrices=False)
    first, share = scores[:, 0] * sizes[0], float(sizes[0].square() / sizes.square().sum())
    return first * first[first.abs().argmax()].sign(), f"the first principal component ({share:.0%}) of {name}"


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
