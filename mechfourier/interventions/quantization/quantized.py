"""`mf.quantized`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mechfourier.core.edit import Indices, Rewiring, as_indices, as_list
from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.core.fingerprint import abridged, fingerprint
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.scoring import dataset_for
from mechfourier.interventions.controls import Controls, Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.interventions.quantization.calibration import Maxima, fitted, layer_maxima
from mechfourier.interventions.quantization.export import export
from mechfourier.interventions.quantization.formats import LLAMA_CPP, Format, as_format, integers
from mechfourier.interventions.quantization.layers import Names, as_names, by_layer, named, require_reach
from mechfourier.interventions.quantization.rewiring import rounding
from mechfourier.interventions.quantization.rounding import MAX_BITS, USUAL_SMOOTHING, Rounder, Scheme
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.backends.linear import LinearLayer
from mechfourier.models.backends.storage import model_type, outer_layers
from mechfourier.models.interrupts import interruptibly
from mechfourier.models.record import suspended

_CACHED = ("keys", "values")


class Quantized(Intervention):
    """What `mf.quantized` returns."""

    scheme: Scheme
    keep: tuple[str, ...]
    only: tuple[str, ...] | None
    _others: dict[str, Format]
    """The formats of those that are rounded of the "embeddings", the "head", the "keys" and the "values"."""
    _calibration: Any
    _calibration_id: str

    def __init__(
        self,
        scheme: Scheme,
        others: dict[str, Format],
        calibration: Any,
        keep: Names,
        only: Names | None,
        layers: Indices | None,
    ) -> None:
        self._set(
            sites=(), positions="all", units=None, layers=None if layers is None else as_indices("layers", layers)
        )
        self._set(scheme=scheme, keep=as_names("keep", keep), only=None if only is None else as_names("only", only))
        if self.only == ():
            raise InputError("only= is empty. Leave it out to round every linear layer in the blocks.")
        if not scheme.needs_calibration:
            calibration = None
        elif calibration is None:
            raise InputError(
                "inputs='tensor', smooth= and keep_channels= need the inputs' ranges. "
                "Pass calibration=, some data like that which you will score, but not the same."
            )
        if isinstance(calibration, list | Iterator):  # The user may change the one, and the other runs out.
            calibration = as_list("calibration", calibration)
        self._set(_others=others, _calibration=calibration, _calibration_id=_identity_of(calibration))

    def linear_layers(self, model: Any) -> list[LinearLayer]:
        """The layers that it rounds, each with its `name`, its block as `layer`, and its matrix's `shape`.

        Args:
            model: A TransformerLens model.
        """
        return list(self._formats(backend_of(model)))

    def export(self, tool: str, model: Any) -> Any:
        """What a quantiser needs to make the same for real.

        Args:
            tool: "llama.cpp" gives a `llama-quantize` command, "compressed-tensors" a dictionary of `config_groups`
                and `ignore`, and "torchao" an `FqnToConfig`.
            model: A TransformerLens model.
        """
        if self.scheme != Scheme(format=self.scheme.format, seed=self.scheme.seed) or self._cache:
            raise InputError("An export holds the layers' formats only. Leave out cache= and the options for inputs.")
        backend = backend_of(model)
        formats, outer = self._formats(backend), list(outer_layers(backend).values())
        recipe: dict[str, str | None] = dict.fromkeys(layer.name for layer in backend.linear_layers())
        recipe |= {layer.name: format.name for layer, format in formats.items()}
        if tool != LLAMA_CPP and outer and outer[0].name in recipe:
            raise InputError(f"Rounded embeddings can be exported to llama.cpp only, and not to {tool}.")
        is_split = len({recipe.get(layer.name) for layer in outer}) > 1
        if tool == LLAMA_CPP and is_split and outer[0].weights()[0].equal(outer[1].weights()[0]):
            raise InputError("llama.cpp stores tied embeddings and head as one matrix. Give them one format.")
        sizes = {layer.name: math.prod(layer.shape) for layer in formats}
        return export(tool, recipe, model_type=model_type(backend), sizes=sizes)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"An intervention is frozen, so {name!r} cannot be set. Call mf.quantized again.")

    def __repr__(self) -> str:
        return f"<{self.describe()}>"

    def describe(self) -> str:
        parts = [f"quantized to {self.scheme}", *(f"{part} in {own.name}" for part, own in self._others.items())]
        if self._calibration is not None:
            parts.append(f"calibrated on #{self._calibration_id}")
        if self.layers is not None:
            parts.append(f"in layers {list(self.layers)}")
        if self.only is not None:
            parts.append(f"only {abridged(self.only)}")
        if self.keep:
            parts.append(f"keeping {abridged(self.keep)}")
        return ", ".join(parts)

    def bind(self, backend: Backend) -> Rewiring:
        if self._cache:
            backend.require_head("A key-value cache", "causal")
        rounders = interruptibly(self._rounders, backend).values()
        return rounding(backend, rounders, self._cache, backend.layers(self.layers), repr(self))

    def controls(self, backend: Backend, bound: Any, draws: Draws) -> Controls:
        """None: rounding is a cost to measure, and claims no mechanism."""
        return {}

    @property
    def _cache(self) -> dict[str, Format]:
        return {kind: self._others[kind] for kind in _CACHED if kind in self._others}

    def _formats(self, backend: Backend) -> dict[LinearLayer, Format]:
        """The layers to round. Raises if a name matches none, or if one of them is out of reach."""
        backend.require_unfolded("Simulating quantisation")
        inner, outer, format = backend.linear_layers(), outer_layers(backend), self.scheme.format
        every, blocks = [*inner, *outer.values()], (-1, *backend.layers(self.layers), backend.n_layers)
        chosen = (
            {own.name: format for own in inner} if isinstance(format, Format) else by_layer("format", format, every)
        )
        if self.only is not None:
            chosen = {name: chosen.get(name) for pattern in self.only for name in named("only", pattern, inner)}
        for part in self._others.keys() - _CACHED:
            if part not in outer:
                raise InputError(f"{backend.name} has no {part} over tokens to round.")
            chosen[outer[part].name] = self._others[part]
        # An ignore list may name the head, a pooler or a classifier, which are in full precision anyway.
        exact = {"lm_head", *backend.linear_inputs()} - {name for own in every for name in (own.name, *own.input_names)}
        kept = {name for pattern in set(self.keep) - exact for name in named("keep", pattern, every)}
        formats = {
            layer: own
            for layer in every
            if (own := chosen.get(layer.name)) and layer.layer in blocks and layer.name not in kept
        }
        require_reach(list(formats))
        return formats

    def _rounders(self, backend: Backend) -> dict[str, Rounder]:
        inner, outer = [], {}
        for layer, format in self._formats(backend).items():
            format.require_fit(layer.width, layer.name)
            own = replace(format, inputs=None) if layer.layer < 0 else self.scheme.applied_to(format)
            if 0 <= layer.layer < backend.n_layers:
                inner.append(Rounder(own, layer))
            else:
                outer[layer.name] = Rounder(own, layer)
        layers, maxima, dataset = [own.layer for own in inner], {}, None
        with suspended(backend):
            if hasattr(self._calibration, "maxima"):
                maxima = _maxima_in(self._calibration, layers)
            elif self._calibration is not None:
                dataset = _of_study(self._calibration) or dataset_for(backend, self._calibration, scored=False)
                if self.scheme.smooth is not None or self.scheme.widest_kept or not self.scheme.rotate:
                    maxima = layer_maxima(dataset, layers)
            return fitted(backend, self.scheme, inner, maxima, dataset) | outer


def _of_study(calibration: Any) -> Dataset | None:
    return calibration._rows.dataset() if hasattr(calibration, "input_ranges") else None


def _identity_of(calibration: Any) -> str:
    dataset = _of_study(calibration)
    return fingerprint(dataset.fingerprint() if dataset else getattr(calibration, "maxima", calibration))


def _maxima_in(ranges: Any, layers: Sequence[LinearLayer]) -> Maxima:
    maxima = {}
    for layer in layers:
        found = ranges.maxima.get(layer.input_names[0])
        if found is None or len(found) != layer.width:
            raise InputError(f"These channel ranges do not fit {layer.name}. Measure them on the model to be rounded.")
        maxima[layer.name] = found
    return maxima


def _block_formats(format: Any, bits: int | None, others: Mapping[str, Any]) -> Format | dict[str, Format | None]:
    if bits is not None:
        if format is not None:
            raise InputError("A format has its own bits. Give format= or bits=, not both.")
        check_count("bits", bits, 2, MAX_BITS)
        return integers(int(bits))
    if format is None:
        return {} if others and True not in others.values() else integers(8)
    if not isinstance(format, Mapping):
        return as_format(format)
    as_names("format", list(format))
    return {name: None if own is None else as_format(own) for name, own in format.items()}


def _other_format(part: str, given: Any, of_blocks: Any) -> Format:
    if given is True and not isinstance(of_blocks, Format):
        raise InputError(f"True gives the {part} the blocks' format, but those have several. Name one.")
    format = of_blocks if given is True else as_format(given)
    if part in _CACHED and format.tools and not format.by_row:
        raise InputError(f"{format.name} shares scales over a whole matrix, but a cache grows token by token.")
    return format


def quantized(
    *,
    format: Any = None,
    bits: int | None = None,
    embeddings: Any = False,
    head: Any = False,
    cache: Any = False,
    inputs: str | None = "token",
    input_bits: int | None = None,
    calibration: Any = None,
    smooth: bool | float = False,
    rotate: bool = False,
    keep: Names = (),
    keep_channels: int | Mapping[str, Indices] = 0,
    only: Names | None = None,
    layers: Indices | None = None,
    seed: int = 0,
) -> Quantized:
    """Compute as a quantised model would. By default the blocks' linear layers are int8, with a scale for each token.

    The model's own weights are never changed. It has no gradient, and no controls.

    Args:
        format: "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "W8A8", "FP8", "W4A16", "W4A16_ASYM", "W8A16", "NVFP4", "MXFP4",
            "MXFP4A16" or "NF4", which need the `formats` extra; "int8"; a function of a matrix `[out, in]`; or a
            mapping from layers, named as in `keep`, to any of these. A layer that it omits or maps to None stays exact.
        bits: In place of a format, symmetric integers of 2 to 32 bits, with a scale for each output channel.
        embeddings: A format for the token embeddings, or True for that of the blocks. If this, `head` or `cache` names
            a format, and neither `format` nor `bits` is given, the blocks stay exact.
        head: The same for the head. It is rounded by itself even if it is tied to the embeddings.
        cache: The same for the keys, after any rotary turn, and the values; or a mapping from "keys" and "values".
        inputs: Where the format rounds inputs, "token" gives each token its own scale, and "tensor" gives all the one
            that calibration finds, clipping what lies beyond. None rounds the weights alone.
        input_bits: Round the inputs to integers of this many bits. With `bits`, they have as many, but at least 8.
        calibration: The data, or the `Study`, that gives the inputs' ranges for "tensor", `smooth` and `keep_channels`.
            It runs on the bare model each time that this is applied. Pass a result of `channel_ranges` to measure
            once, or to measure under other interventions.
        smooth: Move the unevenness of each norm's output into the weights that read it, as SmoothQuant does. True is a
            strength of 0.5.
        rotate: Turn each layer's input and weights by the same random orthogonal matrix, which spreads the outliers.
        keep: Layers whose weights and input stay in full precision, by their names in the checkpoint. Whole parts of
            a name match too, such as "down_proj" or "layers.11".
        keep_channels: In each layer, this many of the widest input channels stay in full precision with their weights.
            A mapping from layers to lists names the channels instead.
        only: Of the blocks' layers, round just these, named as in `keep`.
        layers: Of the blocks, round just these.
        seed: Fixes the rotation.
    """
    cached = cache if isinstance(cache, Mapping) else dict.fromkeys(_CACHED, cache)
    for kind in cached:
        check_choice("cache", kind, _CACHED)
    others = {"embeddings": embeddings, "head": head, **cached}
    others = {part: own for part, own in others.items() if own is not None and own is not False}
    formats = _block_formats(format, bits, others)
    if isinstance(keep_channels, Mapping):
        as_names("keep_channels", list(keep_channels))
        keep_channels = {name: as_indices("keep_channels", own) for name, own in keep_channels.items()}
    strength = (USUAL_SMOOTHING if smooth else None) if isinstance(smooth, bool) else smooth
    scheme = Scheme(formats, inputs, input_bits, strength, rotate, keep_channels, seed)
    others = {part: _other_format(part, own, formats) for part, own in others.items()}
    return Quantized(scheme, others, calibration, keep, only, layers)
