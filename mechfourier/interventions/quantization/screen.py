"""Which layers' rounding matters, from one backward pass."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mechfourier.core.errors import InputError
from mechfourier.engine.losses import UNLABELLED, measure, units
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.interventions.quantization.rounding import Rounder
from mechfourier.models.backends.linear import LinearLayer, Multiply
from mechfourier.models.forward import LazyLogits, forward_lazily
from mechfourier.models.gradients import differentiable


def screen(samples: Samples, layers: Sequence[LinearLayer], rounders: Mapping[str, Rounder]) -> dict[str, float]:
    """For each layer: the dot product of its rounding error with the loss's gradient, squared and summed over tokens.

    The products have either sign, so their plain sum can cancel in the very layers that do most harm.
    """

    def work(batch: SampleBatch) -> Tally:
        gates: dict[str, Tensor] = {}

        def add_gated_error(name: str, x: Tensor, weight: Tensor, multiply: Multiply) -> Tensor:
            """Adds the error times a zero for each token, whose gradient is then the product that is wanted."""
            output = multiply(x, weight)
            with torch.no_grad():
                error = multiply(rounders[name].inputs(x), rounders[name].weights(weight)) - output
            if name not in gates:
                gates[name] = torch.zeros_like(output[..., :1], requires_grad=True)
            return output + gates[name] * error

        with ExitStack() as stack, differentiable(samples.backend):
            for layer in layers:
                for product in layer.products:
                    stack.enter_context(product.through(partial(add_gated_error, layer.name)))
            loss = _summed_loss(samples, batch, forward_lazily(samples.backend, batch.inputs))
            products = torch.autograd.grad(loss, list(gates.values()), materialize_grads=True)
        return Tally(sums={name: own.float().square().sum() for name, own in zip(gates, products, strict=True)})

    with torch.inference_mode(False):
        sums = samples.total(work, "Screening layers").sums
    if not all(value.isfinite() for value in sums.values()):
        raise InputError(
            f"The gradients of {samples.backend.name} overflow. Load it with dtype='float32' or 'bfloat16'."
        )
    return {layer.name: float(sums[layer.name]) for layer in layers}


def _summed_loss(samples: Samples, batch: SampleBatch, output: Tensor | LazyLogits) -> Tensor:
    """The loss, or where that is a distance from the intact model and so has no gradient, a random stand-in.

    The expected square of the stand-in's change is proportional to that distance, for small changes.
    """

    def loss_of(part: SampleBatch) -> Tensor:
        return measure(samples, part, output[part.units], None)["loss"].sum()

    if samples.objective not in UNLABELLED:
        # The backward pass computes each part's logits again, so that only one part's are ever held.
        return torch.stack([checkpoint(loss_of, part, use_reentrant=False) for part in batch.parts()]).sum()
    output, owners = units(output[:], batch)
    # Seeded row by row, so that the batches make no difference.
    sizes = owners.cpu().bincount(minlength=len(batch.rows)).tolist()
    generators = [torch.Generator().manual_seed(samples.seed + row) for row in batch.rows]
    draws = [torch.randn(size, output.shape[1], generator=own) for size, own in zip(sizes, generators, strict=True)]
    noise = torch.cat(draws).to(output)
    if samples.objective == "divergence":
        return (noise * output.detach().softmax(-1).sqrt() * output.log_softmax(-1)).sum()
    if samples.backend.head == "none":
        noise = noise / output.detach().norm(dim=-1, keepdim=True).clamp(min=1e-6)
    return (noise * output).sum()
