"""One backward pass that ranks every dimension by how much the loss depends on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from mechfourier.core.edit import Edit, Point
from mechfourier.core.errors import InputError
from mechfourier.engine.losses import UNLABELLED, measure, per_sample, units
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import Backend
from mechfourier.models.forward import NotFiniteError, forward, pick
from mechfourier.models.gradients import differentiable
from mechfourier.models.precision import widened
from mechfourier.outliers.dimensions.criteria import criteria_table, tally_criteria
from mechfourier.outliers.states import counted_tokens

IN_SQUARED_UNITS = ("distance", "regression")


@dataclass(frozen=True)
class Screen:
    """What one pass over the data says of every dimension, before any is removed.

    Attributes:
        gradient: The loss's squared gradient at a gate on the dimension. Each sample has its own gates, shared by all
            the points, and the squares are averaged over samples.
        size: Its largest mean share of a norm's squared output. This matters because the gradient is blind to a
            dimension that dominates: the next norm divides any change of it away.
        criteria: The related criteria.
        variance: Where the loss is a squared error, the variance of what it is measured from, in the same units.
    """

    gradient: Float[Tensor, " d_model"]
    size: Float[Tensor, " d_model"]
    criteria: pd.DataFrame
    variance: float | None


def gradient_screen(samples: Samples, points: Sequence[Point]) -> Screen:
    with torch.inference_mode(False):
        total = samples.total(partial(_tally, samples, tuple(points)), "Gradient screen")
    sums, variance = total.sums, None
    _check_gradient(samples.backend, sums["gradient"])
    if samples.objective in IN_SQUARED_UNITS:
        mean, mean_square = sums["targets"] / sums["outputs"], sums["squared targets"] / sums["outputs"]
        variance = max(float(mean_square - mean.square().sum()), 0.0)
    size = normalize(sums["shares"], p=1, dim=1).amax(0)
    return Screen(sums["gradient"] / len(samples), size, criteria_table(total), variance)


def _tally(samples: Samples, points: tuple[Point, ...], batch: SampleBatch) -> Tally:
    backend, inputs = samples.backend, batch.inputs
    shares: dict[Point, Tensor] = {}
    streams: dict[Point, Tensor] = {}

    def without_padding(x: Tensor) -> Tensor:
        return widened(pick(x.detach(), inputs.layout_for(x).select("all")))

    def gated(x: Tensor, point: Point) -> Tensor:
        shares[point] = normalize(without_padding(x), dim=-1).square().sum(0).cpu()
        return x * gates.to(x)

    with differentiable(backend):
        gates = torch.ones(len(batch.rows), 1, backend.d_model, requires_grad=True)
        readers = {point: partial(streams.__setitem__, point) for point in backend.points(["resid"])}
        output = forward(backend, inputs, edits=[Edit(points, gated, "all")], readers=readers)
        (gradient,) = torch.autograd.grad(_loss(samples, batch, output).sum(), gates)
    layout = inputs.layout_for(streams[backend.last_residual])
    tally = tally_criteria(counted_tokens(batch, layout, {point: without_padding(x) for point, x in streams.items()}))
    tally.sums |= {"gradient": gradient.double().square().sum((0, 1)), "shares": torch.stack(list(shares.values()))}
    if samples.objective in IN_SQUARED_UNITS:
        targets = _targets(samples, batch, output.detach()).cpu().double()
        tally.sums |= {"targets": targets.sum(0), "squared targets": targets.square().sum()}
        tally.sums["outputs"] = torch.tensor(len(targets))
    return tally


def _targets(samples: Samples, batch: SampleBatch, output: Tensor) -> Float[Tensor, "unit width"]:
    """What a squared error is measured from: the scores that were given, or else the intact output."""
    if samples.objective == "regression":
        return batch.targets[:, None]
    output = units(output, batch)[0]
    return normalize(output, dim=-1) if samples.backend.head == "none" else output


def _check_gradient(backend: Backend, squares: Tensor) -> None:
    remedy = "Check the weights, and any intervention or hook that is active."
    if backend.dtype == torch.float16:
        remedy = "In fp16 that is usually its narrow range: load the model with dtype='float32' or 'bfloat16'."
    if not squares.isfinite().all():
        raise NotFiniteError(f"The gradient of {backend.name} is not finite (NaN or infinity). {remedy}")
    if not squares.any():
        raise InputError(f"The gradient of {backend.name} is zero in every dimension, so it ranks none. {remedy}")


def _loss(samples: Samples, batch: SampleBatch, output: Tensor) -> Tensor:
    """Each sample's mean loss. A divergence has no gradient at the intact model, so random targets stand in for it."""
    if samples.objective not in UNLABELLED:
        scores = measure(samples, batch, output, None)
        return scores["loss"] / scores["count"].to(scores["loss"])
    output, owners = units(output, batch)
    counts = per_sample(torch.ones_like(output[:, 0]), owners, batch)
    noise = []
    for count, row in zip(counts.tolist(), batch.rows, strict=True):
        generator = torch.Generator().manual_seed(samples.seed * len(samples) + row)  # The same in any batch.
        noise.append(torch.rand(int(count), output.shape[1], generator=generator))
    uniform = torch.cat(noise).to(output)
    if samples.objective == "divergence":
        gumbel = -(-uniform.log()).log()  # Adding it samples from the model's own output.
        losses = cross_entropy(output, (output.detach() + gumbel).argmax(-1), reduction="none")
    else:
        losses = (output * (uniform - 0.5).sign()).sum(-1)
        if samples.backend.head == "none":
            losses = losses / output.detach().norm(dim=-1)
    return per_sample(losses, owners, batch) / counts
