"""Measuring what linear layers are given, and fitting a rounder to each."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from reprlib import repr as brief
from typing import Any

import torch
from torch import Tensor

from mechfourier.core.edit import check_below
from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.core.fingerprint import fingerprint
from mechfourier.engine.batch import Batch
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.scoring import dataset_for
from mechfourier.engine.states import massive_in
from mechfourier.engine.tally import Tally
from mechfourier.interventions.quantization.formats import MAX_BITS, Format, rounded
from mechfourier.interventions.quantization.layers import by_layer, never_ran
from mechfourier.interventions.quantization.rounding import Rounder, smoothing_divisors
from mechfourier.models.backends import Backend
from mechfourier.models.backends.linear import LinearLayer, Multiply, Product
from mechfourier.models.forward import forward, read
from mechfourier.models.precision import widened
from mechfourier.models.reference import Reference

_MOST_CHANNELS = 1 << 20
Maxima = dict[str, Tensor]
"""For each name, the largest magnitude in each input channel."""
View = Callable[[str, Tensor], Tensor]
"""Maps a named layer's inputs to the values whose maxima are wanted."""


def input_maxima(
    dataset: Dataset,
    products: Mapping[str, Product],
    description: str,
    *,
    head: bool = False,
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
    if kept is None or len(vectors) % kept.numel():  # A pooler is given one vector for each text.
        return vectors
    return vectors[kept.flatten().repeat_interleave(len(vectors) // kept.numel()).to(x.device)]  # Experts get several.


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


@dataclass(frozen=True)
class Scheme:
    """What is done beside a format's own rounding. The fields are arguments of `mf.quantized`."""

    inputs: str | None = "token"
    input_bits: int | None = None
    smooth: float | None = None
    rotate: bool = False
    keep_channels: int | Mapping[str, tuple[int, ...]] = 0
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("inputs", self.inputs, ("tensor", "token", None))
        check_choice("rotate", self.rotate, (False, True))
        check_count("seed", self.seed, 0, 2**63 - 1)
        if not isinstance(self.keep_channels, Mapping):
            check_count("keep_channels", self.keep_channels, 0, _MOST_CHANNELS)
        if self.smooth is not None and not (isinstance(self.smooth, Real) and 0 <= self.smooth <= 1):
            raise InputError(f"smooth={brief(self.smooth)} must be True, False, or a strength from 0 to 1.")
        if self.input_bits is not None:
            check_count("input_bits", self.input_bits, 2, MAX_BITS)
            if self.inputs is None:
                raise InputError("inputs=None leaves the inputs exact, so input_bits= would do nothing. Leave one out.")

    @property
    def needs_calibration(self) -> bool:
        keeps_widest = not isinstance(self.keep_channels, Mapping) and self.keep_channels > 0
        return self.inputs == "tensor" or self.smooth is not None or keeps_widest

    def fitted(self, backend: Backend, formats: Mapping[LinearLayer, Format], calibration: Any) -> dict[str, Rounder]:
        """A rounder for each layer. The embeddings and the head get their format and no more."""
        rounders = {layer.name: Rounder(self._with_inputs(own, layer), layer) for layer, own in formats.items()}
        layers = [layer for layer in formats if 0 <= layer.layer < backend.n_layers]
        maxima = {} if calibration is None else _maxima_on(backend, calibration, layers)
        kept, readers = self._kept(layers, maxima), {} if self.smooth is None else norm_readers(backend)
        for layer in layers:
            name, divisors, signs = layer.name, None, None
            if self.smooth is not None and name in readers:
                weights = [
                    widened(own.abs().flatten(0, -2).amax(0)).cpu()
                    for reader in readers[name]
                    for own in reader.weights()
                ]
                divisors = smoothing_divisors(maxima[name], torch.stack(weights).amax(0), self.smooth)
            if self.rotate:
                generator = torch.Generator().manual_seed(int(self.seed))
                signs = torch.randint(2, [layer.width], generator=generator) * 2.0 - 1
            rounders[name] = replace(rounders[name], kept=kept.get(name), divisors=divisors, signs=signs)
        if self.inputs != "tensor":
            return rounders
        if self.rotate:
            maxima = _maxima_on(backend, calibration, layers, lambda name, x: rounders[name].before_rounding(x))
        else:
            maxima = {name: rounders[name].before_rounding(own) for name, own in maxima.items()}
        return rounders | {name: replace(rounders[name], input_limit=own.max()) for name, own in maxima.items()}

    def _with_inputs(self, format: Format, layer: LinearLayer) -> Format:
        if self.inputs is None or layer.layer < 0:
            return replace(format, inputs=None)
        return format if self.input_bits is None else replace(format, inputs=partial(rounded, bits=self.input_bits))

    def _kept(self, layers: Sequence[LinearLayer], maxima: Maxima) -> dict[str, Tensor]:
        chosen: Mapping[str, Sequence[int]] = {}
        if isinstance(self.keep_channels, Mapping):
            chosen = by_layer("keep_channels", self.keep_channels, layers)
        elif count := self.keep_channels:
            chosen = {name: own.argsort(stable=True)[-count:].tolist() for name, own in maxima.items()}
        masks = {}
        for layer in (layer for layer in layers if chosen.get(layer.name)):
            check_below("keep_channels", chosen[layer.name], layer.width)
            masks[layer.name] = torch.isin(torch.arange(layer.width), torch.tensor(chosen[layer.name]))
            if masks[layer.name].all():
                raise InputError(f"keep_channels= leaves nothing to round in {layer.name}. Keep fewer, or use keep=.")
        return masks


def _maxima_on(backend: Backend, calibration: Any, layers: Sequence[LinearLayer], view: View | None = None) -> Maxima:
    """Those of the layers' inputs, from data, a study or a result of `channel_ranges`."""
    if not hasattr(calibration, "maxima"):
        dataset = _of_study(calibration) or dataset_for(backend, calibration, scored=False)
        maxima = input_maxima(dataset, {own.name: own.products[0] for own in layers}, "Calibrating", view=view)
        if missed := [layer.name for layer in layers if layer.name not in maxima]:
            raise never_ran(missed[0])
        return maxima
    if view is not None:
        raise InputError("Channel ranges do not give the range of a rotated input. Pass the texts as calibration=.")
    for layer in layers:
        if len(calibration.maxima.get(layer.input_names[0], ())) != layer.width:
            raise InputError(f"These channel ranges do not fit {layer.name}. Measure them on the model to be rounded.")
    return {layer.name: calibration.maxima[layer.input_names[0]] for layer in layers}


def _of_study(calibration: Any) -> Dataset | None:
    return calibration._rows.dataset() if hasattr(calibration, "input_ranges") else None


def identity_of(calibration: Any) -> str:
    dataset = _of_study(calibration)
    return fingerprint(dataset.fingerprint() if dataset else getattr(calibration, "maxima", calibration))
