"""`mf.quantized`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mechfourier.core.edit import Indices, Positions, Rewiring, as_indices, as_list
from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.core.fingerprint import abridged
from mechfourier.interventions.controls import Controls, Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.interventions.quantization.calibration import Scheme, identity_of
from mechfourier.interventions.quantization.formats import MAX_BITS, Format, as_format, integers
from mechfourier.interventions.quantization.layers import Names, as_names, by_layer, named, require_reach
from mechfourier.interventions.quantization.rewiring import rounding
from mechfourier.interventions.quantization.rounding import Rounder
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.backends.linear import LinearLayer
from mechfourier.models.backends.storage import outer_layers
from mechfourier.models.interrupts import interruptibly
from mechfourier.models.record import suspended

_USUAL_SMOOTHING = 0.5
_CACHED = ("keys", "values")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Quantized(Intervention):
    """What `mf.quantized` returns. `others` has the formats of the "embeddings", "head", "keys" and "values"."""

    format: Format | dict[str, Format | None]
    others: dict[str, Format]
    scheme: Scheme
    calibration: Any
    calibration_id: str | None
    keep: tuple[str, ...]
    only: tuple[str, ...] | None
    layers: tuple[int, ...] | None
    sites: tuple[str, ...] = ()
    positions: Positions = "all"
    units: None = None

    def linear_layers(self, model: Any) -> list[LinearLayer]:
        """The layers that it rounds, each with its `name`, its block as `layer`, and its matrix's `shape`.

        Args:
            model: A TransformerLens model.
        """
        return list(self._formats(backend_of(model)))

    def __repr__(self) -> str:
        return f"<{self.describe()}>"

    def describe(self) -> str:
        options = {name: own for name, own in vars(self.scheme).items() if own != getattr(Scheme, name)}
        choices = {"calibration": self.calibration_id, "layers": self.layers, "only": self.only, "keep": self.keep}
        options = {"format": self.format} | self.others | options | {name: own for name, own in choices.items() if own}
        return "quantized with " + ", ".join(f"{name}={_label(own)}" for name, own in options.items())

    def bind(self, backend: Backend) -> Rewiring:
        if cache := {kind: own for kind, own in self.others.items() if kind in _CACHED}:
            backend.require_head("A key-value cache", "causal")
        rounders = interruptibly(self._rounders, backend).values()
        return rounding(backend, rounders, cache, backend.layers(self.layers), repr(self))

    def controls(self, backend: Backend, bound: Any, draws: Draws) -> Controls:
        """None: rounding is a cost to measure, and claims no mechanism."""
        return {}

    def _formats(self, backend: Backend) -> dict[LinearLayer, Format]:
        """The layers to round. Raises if a name matches none, or if one of them is out of reach."""
        backend.require_unfolded("Simulating quantisation")
        inner, outer, format = backend.linear_layers(), outer_layers(backend), self.format
        every, blocks = [*inner, *outer.values()], (-1, *backend.layers(self.layers), backend.n_layers)
        chosen = by_layer("format", format, every) if isinstance(format, dict) else {own.name: format for own in inner}
        if self.only is not None:
            chosen = {name: chosen.get(name) for pattern in self.only for name in named("only", pattern, inner)}
        for part in self.others.keys() - _CACHED:
            if part not in outer:
                raise InputError(f"{backend.name} has no {part} over tokens to round.")
            chosen[outer[part].name] = self.others[part]
        # An ignore list may name the head, a pooler or a classifier, which are in full precision anyway.
        exact = {"lm_head", *backend.linear_inputs()} - {name for own in every for name in (own.name, *own.input_names)}
        chosen |= {name: None for pattern in set(self.keep) - exact for name in named("keep", pattern, every)}
        wanted = [layer for layer in every if layer.layer in blocks and not layer.is_router]  # No tool rounds a router.
        formats = {layer: own for layer in wanted if (own := chosen.get(layer.name))}
        require_reach(list(formats))
        return formats

    def _rounders(self, backend: Backend) -> dict[str, Rounder]:
        for layer, format in (formats := self._formats(backend)).items():
            format.require_fit(layer.width, layer.name)
        with suspended(backend):
            return self.scheme.fitted(backend, formats, self.calibration)


def _label(value: Any) -> str:
    if isinstance(value, dict):
        value = tuple(f"{name}: {_label(own)}" for name, own in value.items())
    return abridged(value) if isinstance(value, tuple) else str(getattr(value, "name", value))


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
) -> Intervention:
    """Compute as a quantised model would. By default the blocks' linear layers are int8, with a scale for each token.

    The model's own weights are never changed. It has no gradient, and no controls.

    Args:
        format: "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "W8A8", "FP8", "W4A16", "W4A16_ASYM", "W8A16", "NVFP4", "MXFP4",
            "MXFP4A16" or "NF4", which need the `formats` extra; "int8"; a function of a matrix `[out, in]`; or a
            mapping from layers, named as in `keep`, to any of these. A layer that it omits or maps to None stays exact.
        bits: In place of a format, symmetric integers of 2 to 32 bits, with a scale for each output channel.
        embeddings: A format for the token embeddings, or True for that of the blocks. If this, `head` or `cache` names
            a format, and neither `format` nor `bits` is given, the blocks stay exact.
        head: A format for the head, or True. It is rounded by itself even if it is tied to the embeddings.
        cache: A format for the keys, after any rotary turn, and the values; True; or a mapping from those two words.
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
    strength = (_USUAL_SMOOTHING if smooth else None) if isinstance(smooth, bool) else smooth
    scheme = Scheme(inputs, input_bits, strength, rotate, keep_channels, seed)
    if inputs == "tensor" and isinstance(formats, Format) and not (formats.inputs or input_bits):
        raise InputError(f"{formats.name} leaves the inputs alone, so inputs='tensor' would do nothing.")
    if scheme.needs_calibration and calibration is None:
        raise InputError(
            "inputs='tensor', smooth= and keep_channels= need the inputs' ranges. "
            "Pass calibration=, some data like that which you will score, but not the same."
        )
    if isinstance(calibration, list | Iterator):  # The user may change the one, and the other runs out.
        calibration = as_list("calibration", calibration)
    if only is not None and not (only := as_names("only", only)):
        raise InputError("only= is empty. Leave it out to round every linear layer in the blocks.")
    return Quantized(
        format=formats,
        others={part: _other_format(part, own, formats) for part, own in others.items()},
        scheme=scheme,
        calibration=calibration if scheme.needs_calibration else None,
        calibration_id=identity_of(calibration) if scheme.needs_calibration else None,
        keep=as_names("keep", keep),
        only=only,
        layers=None if layers is None else as_indices("layers", layers),
    )
