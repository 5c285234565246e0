"""Which layers' rounding matters, from one backward pass."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mechfourier.core.errors import InputError
from mechfourier.engine.losses import units
from mechfourier.engine.sample_batch import SampleBatch
from mechfourier.engine.samples import Samples
from mechfourier.engine.tally import Tally
from mechfourier.interventions.quantization.layers import never_ran
from mechfourier.interventions.quantization.quantized import Quantized
from mechfourier.models.backends.linear import Multiply
from mechfourier.models.forward import LazyLogits, forward_lazily
from mechfourier.models.gradients import differentiable
from mechfourier.models.precision import widened


def screen(study: Any, roundings: Mapping[str, Quantized]) -> pd.DataFrame:
    """How much each layer's rounding matters, with a row for each layer and a column for each rounding.

    A score is the dot product of the layer's rounding error with a gradient, squared and summed over the tokens. The
    gradient is that of the loss on the model's own samples, so small scores are in proportion to the KL divergence.

    Args:
        study: An `mf.Study` of texts, images or audio.
        roundings: Results of `mf.quantized`, by name, that all round the same layers of the blocks.
    """
    samples = study._rows.samples()
    rounders = {key: own._rounders(study.parts) for key, own in roundings.items()}
    layers = [rounder.layer for rounder in next(iter(rounders.values())).values()]

    def work(batch: SampleBatch) -> Tally:
        calls: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        gates: dict[tuple[str, int], Tensor] = {}

        def watch(key: tuple[str, int], x: Tensor, weight: Tensor, multiply: Multiply) -> Tensor:
            """Adds zeros, whose gradient is the output's."""
            output, calls[key] = multiply(x, weight), (x.detach(), weight)
            gates[key] = output.new_zeros(()).expand_as(output).requires_grad_()
            return output + gates[key]

        with ExitStack() as stack, differentiable(samples.backend):
            for layer in layers:
                for place, product in enumerate(layer.products):
                    stack.enter_context(product.through(partial(watch, (layer.name, place))))
            loss = _sampled_loss(samples, batch, forward_lazily(samples.backend, batch.inputs))
            gradients = torch.autograd.grad(loss, list(gates.values()), materialize_grads=True)
        by_token: dict[str, Tensor] = {}
        for ((name, place), (x, weight)), gradient in zip(calls.items(), gradients, strict=True):
            product = next(iter(rounders.values()))[name].layer.products[place]
            exact, products = product.times(widened(x), widened(weight)), []
            for rounder in (own[name] for own in rounders.values()):
                rounded = product.times(rounder.inputs(x), rounder.weights(weight, rounder.layer.products[place]))
                products.append(((rounded - exact) * gradient).sum(-1).flatten())
            by_token[name] = torch.stack(products) + by_token.get(name, 0)  # A fused layer's parts add up.
        return Tally(sums={name: own.square().sum(1) for name, own in by_token.items()})

    with torch.inference_mode(False), torch.no_grad():
        sums = samples.total(work, "Screening layers").sums
    if missed := [layer.name for layer in layers if layer.name not in sums]:
        raise never_ran(missed[0])
    if not all(value.isfinite().all() for value in sums.values()):
        raise InputError(
            f"The gradients of {samples.backend.name} overflow. Load it with dtype='float32' or 'bfloat16'."
        )
    return pd.DataFrame([sums[own.name].tolist() for own in layers], [own.name for own in layers], list(roundings))


def _sampled_loss(samples: Samples, batch: SampleBatch, output: Tensor | LazyLogits) -> Tensor:
    """A random loss, the expected square of whose change is in proportion to the distance from the intact model."""
    if samples.objective in ("next-token", "masked-LM"):
        assert batch.inputs.scored is not None
        quantiles = _drawn(torch.rand, samples, batch, batch.inputs.scored.nonzero()[:, 0], 1)

        def loss_of(part: SampleBatch) -> Tensor:
            logs = widened(output[part.units]).log_softmax(-1)
            totals = logs.detach().exp().cumsum(-1)
            labels = torch.searchsorted(totals, quantiles[part.units].to(totals) * totals[:, -1:])
            return logs.gather(1, labels).sum()

        # The backward pass computes each part's logits again, so that only one part's are ever held.
        return torch.stack([checkpoint(loss_of, part, use_reentrant=False) for part in batch.parts()]).sum()
    output, owners = units(output[:], batch)
    noise = _drawn(torch.randn, samples, batch, owners, output.shape[1]).to(output)
    if samples.objective not in ("distance", "regression"):  # A sure classifier would only ever sample its top class.
        return (noise * output.detach().softmax(-1).sqrt() * output.log_softmax(-1)).sum()
    if samples.backend.head == "none":
        noise = noise / output.detach().norm(dim=-1, keepdim=True).clamp(min=1e-6)
    return (noise * output).sum()


def _drawn(draw: Callable[..., Tensor], samples: Samples, batch: SampleBatch, owners: Tensor, width: int) -> Tensor:
    """Random values for each unit. They are seeded row by row, so that the batches make no difference."""
    sizes = owners.cpu().bincount(minlength=len(batch.rows)).tolist()
    generators = [torch.Generator().manual_seed(samples.seed + row) for row in batch.rows]
    return torch.cat([draw(size, width, generator=own) for size, own in zip(sizes, generators, strict=True)])
