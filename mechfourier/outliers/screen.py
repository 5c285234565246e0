"""One backward pass that ranks every dimension by how much the loss depends on it."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechfourier.core.edit import Edit, Point
from mechfourier.evaluation.losses import UNLABELLED, measure, per_sample, units
from mechfourier.models.batching import Tally
from mechfourier.models.forward import forward
from mechfourier.models.samples import SampleBatch, Samples


def gradient_screen(samples: Samples, points: Sequence[Point]) -> Float[Tensor, " d_model"]:
    """The mean square, over samples, of the loss's gradient at a gate on each dimension, shared by all the points."""
    anatomy = samples.anatomy

    def work(batch: SampleBatch) -> Tally:
        with torch.enable_grad():
            gates = torch.ones(len(batch.rows), 1, anatomy.d_model, requires_grad=True)
            output = forward(anatomy, batch.inputs, edits=[Edit(tuple(points), lambda x, _: x * gates.to(x), "all")])
            (gradient,) = torch.autograd.grad(_loss(samples, batch, output).sum(), gates)
        return Tally({"squares": gradient.double().square().sum((0, 1))})

    with torch.inference_mode(False):
        return samples.total(work, "Gradient screen").sums["squares"] / len(samples)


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
