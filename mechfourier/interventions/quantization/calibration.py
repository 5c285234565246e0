"""Measuring what linear layers are given, and fitting a rounder to each."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import check_below
from mechfourier.core.errors import InputError
from mechfourier.engine.batch import Batch
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.states import massive_in
from mechfourier.engine.tally import Tally
from mechfourier.interventions.quantization.layers import by_layer, never_ran
from mechfourier.interventions.quantization.rounding import Rounder, Scheme, smoothing_divisors
from mechfourier.models.backends import Backend
from mechfourier.models.backends.linear import LinearLayer, Multiply, Product
from mechfourier.models.forward import forward, read
from mechfourier.models.precision import widened
from mechfourier.models.reference import Reference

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
            raise never_ran(layer.name)
    return maxima


def fitted(
    backend: Backend, scheme: Scheme, plain: Sequence[Rounder], maxima: Maxima, dataset: Dataset | None
) -> dict[str, Rounder]:
    """The rounders of some of the blocks' layers, with all that a scheme adds to their formats.

    Args:
        backend: The bare model.
        scheme: How to round.
        plain: A rounder for each layer, with only its format.
        maxima: Their inputs' maxima. It may be empty if the scheme needs no calibration.
        dataset: The data that gave the maxima. It is run again to find the range of rotated inputs.
    """
    layers, rounders = [own.layer for own in plain], {}
    kept, readers = _kept_channels(scheme, layers, maxima), {} if scheme.smooth is None else norm_readers(backend)
    for rounder in plain:
        name, divisors, signs = rounder.layer.name, None, None
        if scheme.smooth is not None and name in readers:
            weights = [widened(own.abs().amax(0)).cpu() for layer in readers[name] for own in layer.weights()]
            divisors = smoothing_divisors(maxima[name], torch.stack(weights).amax(0), scheme.smooth)
        if scheme.rotate:
            generator = torch.Generator().manual_seed(int(scheme.seed))
            signs = torch.randint(2, [rounder.layer.width], generator=generator) * 2.0 - 1
        rounders[name] = replace(rounder, kept=kept.get(name), divisors=divisors, signs=signs)
    if scheme.inputs != "tensor":
        return rounders
    if not scheme.rotate:
        ranges = {name: rounder.before_rounding(maxima[name]) for name, rounder in rounders.items()}
    elif dataset is not None:
        ranges = layer_maxima(dataset, layers, lambda name, x: rounders[name].before_rounding(x))
    else:
        raise InputError("Channel ranges do not give the range of a rotated input. Pass the texts as calibration=.")
    return {name: replace(rounder, input_limit=ranges[name].max()) for name, rounder in rounders.items()}


def _kept_channels(scheme: Scheme, layers: Sequence[LinearLayer], maxima: Maxima) -> dict[str, Tensor]:
    chosen: Mapping[str, Sequence[int]] = {}
    if isinstance(scheme.keep_channels, Mapping):
        chosen = by_layer("keep_channels", scheme.keep_channels, layers)
    elif count := scheme.keep_channels:
        chosen = {name: own.argsort(stable=True)[-count:].tolist() for name, own in maxima.items()}
    masks = {}
    for layer in layers:
        if channels := chosen.get(layer.name):
            check_below("keep_channels", channels, layer.width)
            masks[layer.name] = torch.isin(torch.arange(layer.width), torch.tensor(channels))
            if masks[layer.name].all():
                raise InputError(
                    f"keep_channels= leaves nothing to round in {layer.name}, which has {layer.width} inputs. "
                    "Keep fewer, or name the layer in keep=."
                )
    return masks


@torch.no_grad()
def norm_readers(backend: Backend) -> dict[str, list[LinearLayer]]:
    """For each layer whose input is a norm's output, all the layers that read that one. A trial pass shows which."""
    by_output: dict[tuple[float, ...], list[LinearLayer]] = {}

    def readers_of(x: Tensor, *, is_norm: bool = False) -> list[LinearLayer]:
        last_values = tuple(x.flatten()[-backend.d_model :].to(backend.dtype).tolist())
        return by_output.setdefault(last_values, []) if is_norm else by_output.get(last_values, [])

    def note_output(_module: Any, _args: Any, output: Tensor) -> None:
        readers_of(output, is_norm=True)

    def note_input(layer: LinearLayer, x: Tensor, weight: Tensor, multiply: Multiply) -> Tensor:
        readers_of(x).append(layer)
        return multiply(x, weight)

    with ExitStack() as stack:
        for norm in (module for module in backend.modules if "Norm" in type(module).__name__):
            stack.enter_context(norm.register_forward_hook(note_output))
        for layer in (layer for layer in backend.linear_layers() if layer.products):
            stack.enter_context(layer.products[0].through(partial(note_input, layer), first=True))
        if backend.modality == "text":
            backend.run(torch.tensor([[backend.vocab_size // 2, backend.vocab_size // 3]]), {})
        else:
            Reference.of(backend.model.original_model)
    return {layer.name: readers for readers in by_output.values() for layer in readers}
