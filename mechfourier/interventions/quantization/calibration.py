"""Measuring what linear layers are given, and fitting a rounder to each."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mechfourier.core.errors import InputError
from mechfourier.engine.batch import Batch
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.states import massive_in
from mechfourier.engine.tally import Tally
from mechfourier.interventions.quantization.layers import never_ran
from mechfourier.interventions.quantization.rounding import Rounder, Scheme, smoothing_divisors
from mechfourier.models.backends.linear import LinearLayer, Multiply, Product
from mechfourier.models.forward import forward, read
from mechfourier.models.precision import widened

Maxima = dict[str, Tensor]
"""For each name, the largest magnitude in each input channel."""
View = Callable[[str, Tensor], Tensor]
"""Maps a named layer's inputs to the values whose maxima are wanted."""


def input_maxima(
    dataset: Dataset,
    products: Mapping[str, Product],
    description: str,
    *,
    head: bool,
    view: View | None = None,
    skip_massive: bool = False,
) -> Maxima:
    """The maxima over every token but padding, for each product that runs. Without `head`, only the blocks run."""
    backend = dataset.backend

    def work(batch: Batch) -> Tally:
        tally, inputs = Tally(), batch.track(()).inputs
        kept = None if inputs.layout is None else inputs.layout.select("all")
        if skip_massive:
            massive = massive_in(batch)[1]
            kept = ~massive if kept is None else kept & ~massive

        def note(name: str, x: Tensor, weight: Tensor, multiply: Multiply) -> Tensor:
            vectors = widened(_vectors_at(x, kept))
            if not len(vectors):
                vectors = vectors.new_zeros(1, vectors.shape[1])
            largest = (vectors if view is None else view(name, vectors)).abs().amax(0)
            tally.maxima[name] = torch.maximum(largest, tally.maxima.get(name, largest))
            skips_logits = products[name].unembeds and inputs.shortcuts
            return multiply(x[:, :1] if skips_logits else x, weight)

        with ExitStack() as stack:
            for name, product in products.items():
                stack.enter_context(product.through(partial(note, name), first=True))
            if head:
                forward(backend, replace(inputs, scored=None))
            else:
                read(backend, inputs, {backend.last_residual: lambda _: None})
        return tally

    return dataset.total(work, description, positions="all").maxima


def _vectors_at(x: Tensor, kept: Tensor | None) -> Tensor:
    vectors = x.flatten(0, -2)
    if kept is None or len(vectors) != kept.numel():  # A pooler is given one vector for each text.
        return vectors
    return vectors[kept.flatten().to(x.device)]


def layer_maxima(dataset: Dataset, layers: Sequence[LinearLayer], view: View | None = None) -> Maxima:
    products = {layer.name: layer.products[0] for layer in layers}
    maxima = input_maxima(dataset, products, "Calibrating", head=False, view=view)
    for layer in layers:
        if layer.name not in maxima:
            raise never_ran(layer)
    return maxima


def fitted(
    scheme: Scheme, layers: Sequence[LinearLayer], maxima: Maxima, dataset: Dataset | None
) -> dict[str, Rounder]:
    """A rounder for each layer.

    Args:
        scheme: How to round.
        layers: The layers to round.
        maxima: Their inputs' maxima. It may be empty if the scheme needs no calibration.
        dataset: The data that gave the maxima. It is run again to find the range of rotated inputs.
    """
    rounders = {layer.name: _unscaled(scheme, layer, maxima) for layer in layers}
    if scheme.inputs != "tensor":
        return rounders
    if not scheme.rotate:
        ranges = {name: rounder.before_rounding(maxima[name]) for name, rounder in rounders.items()}
    elif dataset is not None:
        ranges = layer_maxima(dataset, layers, lambda name, x: rounders[name].before_rounding(x))
    else:
        raise InputError("Channel ranges do not give the range of a rotated input. Pass the texts as calibration=.")
    return {name: replace(rounder, input_limit=ranges[name].max()) for name, rounder in rounders.items()}


def _unscaled(scheme: Scheme, layer: LinearLayer, maxima: Maxima) -> Rounder:
    """A rounder with everything but the limit of its input."""
    width = layer.width
    if scheme.keep_channels >= width:
        raise InputError(
            f"keep_channels={scheme.keep_channels} leaves nothing to round in {layer.name}, which has {width} inputs. "
            "Keep fewer, or name the layer in keep=."
        )
    rounder = Rounder(scheme)
    if scheme.keep_channels:
        narrowest = maxima[layer.name].argsort(stable=True)[: -scheme.keep_channels]
        rounder = replace(rounder, channels=narrowest.sort().values)
    if scheme.smooth is not None:
        weights = torch.stack([widened(weight.abs().amax(0)).cpu() for weight in layer.weights()]).amax(0)
        divisors = smoothing_divisors(maxima[layer.name], weights, scheme.smooth)
        rounder = replace(rounder, divisors=rounder.before_rounding(divisors))
    if scheme.rotate:
        generator = torch.Generator().manual_seed(int(scheme.seed))
        signs = torch.randint(2, [width - scheme.keep_channels], generator=generator) * 2.0 - 1
        rounder = replace(rounder, signs=signs)
    return rounder
