"""One backward pass that ranks every dimension by how much the loss depends on it."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from mechfourier.core.edit import Edit, Point
from mechfourier.engine.losses import UNLABELLED, measure, per_sample, units
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.forward import forward
from mechfourier.outliers.states import real_positions


def gradient_screen(
    samples: Samples, points: Sequence[Point]
) -> tuple[Float[Tensor, " d_model"], Float[Tensor, " d_model"]]:
    """Two scores for each dimension: the loss's squared gradient at a gate on it, and its size.

    Each sample has one gate for each dimension, shared by all the points, and the squares are averaged over samples.
    The size is the dimension's largest mean share of a norm's squared output. It matters because the gradient is blind
    to a dimension that dominates: the next norm divides any change of it away.
    """
    backend = samples.backend

    def work(batch: SampleBatch) -> Tally:
        shares: dict[Point, Tensor] = {}

        def gated(x: Tensor, point: Point) -> Tensor:
            shares[point] = normalize(x.detach()[real_positions(batch, x)].float(), dim=-1).square().sum(0).cpu()
            return x * gates.to(x)

        with torch.enable_grad():
            gates = torch.ones(len(batch.rows), 1, backend.d_model, requires_grad=True)
            output = forward(backend, batch.inputs, edits=[Edit(tuple(points), gated, "all")])
            (gradient,) = torch.autograd.grad(_loss(samples, batch, output).sum(), gates)
        return Tally({"squares": gradient.double().square().sum((0, 1)), "shares": torch.stack(list(shares.values()))})

    with torch.inference_mode(False):
        sums = samples.total(work, "Gradient screen").sums
    return sums["squares"] / len(samples), normalize(sums["shares"], p=1, dim=1).amax(0)


def _loss(samples: Samples, batch: SampleBatch, output: Tensor) -> Tensor:
    """Each sample's mean loss. A divergence has no gradient at the intact model, so random targets stand in for it."""
    if samples.objective not in UNLABELLED:
        scores = measure(samples, batch, output, None)
        return scores["loss"] / scores["count"].to(scores["loss"])
    output, owners = units(output, batch)
    counts = per_sample(torch.ones_like(output[:, 0]), owners, batch)
    # A generator for each sample, so that its targets are the same in any batch.
    shapes = [
        ((int(count), output.shape[1]), samples.seed * len(samples) + row)
        for count, row in zip(counts, batch.rows, strict=True)
    ]
    uniform = torch.cat(
        [torch.rand(shape, generator=torch.Generator().manual_seed(seed)) for shape, seed in shapes]
    ).to(output)
    if samples.objective == "divergence":
        sampled = (output.detach() - (-uniform.log()).log()).argmax(
            -1
        )  # Gumbel's way to sample the model's own output.
        return per_sample(cross_entropy(output, sampled, reduction="none"), owners, batch) / counts
    projected = (output * (uniform - 0.5).sign()).sum(-1) / output.detach().norm(dim=-1)
    return per_sample(projected, owners, batch) / counts
