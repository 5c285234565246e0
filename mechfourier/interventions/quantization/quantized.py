"""`mf.quantized`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mechfourier.core.edit import Indices, Rewiring, as_indices, as_list
from mechfourier.core.errors import InputError
from mechfourier.core.fingerprint import abridged, fingerprint
from mechfourier.engine.dataset import Dataset
from mechfourier.engine.scoring import dataset_for
from mechfourier.interventions.controls import Controls, Draws
from mechfourier.interventions.intervention import Intervention
from mechfourier.interventions.quantization.calibration import Maxima, fitted, layer_maxima
from mechfourier.interventions.quantization.layers import Names, as_names, chosen_layers
from mechfourier.interventions.quantization.rewiring import rounding
from mechfourier.interventions.quantization.rounding import USUAL_SMOOTHING, Rounder, Scheme
from mechfourier.interventions.quantization.screen import screen
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.backends.linear import LinearLayer
from mechfourier.models.interrupts import interruptibly
from mechfourier.models.record import suspended


class Quantized(Intervention):
    """What `mf.quantized` returns."""

    scheme: Scheme
    keep: tuple[str, ...]
    only: tuple[str, ...] | None
    _calibration: Any
    _calibration_id: str

    def __init__(
        self, scheme: Scheme, calibration: Any, keep: Names, only: Names | None, layers: Indices | None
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
        self._set(_calibration=calibration, _calibration_id=_identity_of(calibration))

    def linear_layers(self, model: Any) -> list[LinearLayer]:
        """The layers that it rounds, each with its `name`, its block as `layer`, and its input's `width`.

        Args:
            model: A TransformerLens model.
        """
        return chosen_layers(backend_of(model), keep=self.keep, only=self.only, layers=self.layers)

    def screen(self, study: Any) -> dict[str, float]:
        """How much each layer's rounding matters, from one backward pass.

        That is the dot product of its rounding error with the loss's gradient, squared and summed over the tokens.

        Args:
            study: An `mf.Study` of texts, images or audio.
        """
        layers = self.linear_layers(study.model)
        return screen(study._rows.samples(), layers, self._rounders(study.parts, layers))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"An intervention is frozen, so {name!r} cannot be set. Call mf.quantized again.")

    def __repr__(self) -> str:
        return f"<{self.describe()}>"

    def describe(self) -> str:
        parts = [f"quantized to {self.scheme}"]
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
        layers = self.linear_layers(backend.model)
        return rounding(backend, layers, interruptibly(self._rounders, backend, layers), repr(self))

    def controls(self, backend: Backend, bound: Any, draws: Draws) -> Controls:
        """None: rounding is a cost to measure, and claims no mechanism."""
        return {}

    def _rounders(self, backend: Backend, layers: Sequence[LinearLayer]) -> dict[str, Rounder]:
        if self._calibration is None:
            return fitted(self.scheme, layers, {}, None)
        if hasattr(self._calibration, "maxima"):
            return fitted(self.scheme, layers, _maxima_in(self._calibration, layers), None)
        with suspended(backend):
            dataset = _of_study(self._calibration) or dataset_for(backend, self._calibration, scored=False)
            needs_maxima = self.scheme.smooth is not None or self.scheme.keep_channels or not self.scheme.rotate
            return fitted(self.scheme, layers, layer_maxima(dataset, layers) if needs_maxima else {}, dataset)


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


def quantized(
    *,
    bits: int = 8,
    inputs: str | None = "token",
    input_bits: int | None = None,
    calibration: Any = None,
    smooth: bool | float = False,
    rotate: bool = False,
    keep: Names = (),
    keep_channels: int = 0,
    only: Names | None = None,
    layers: Indices | None = None,
    seed: int = 0,
) -> Intervention:
    """Compute the blocks' linear layers as a quantised model would. The embeddings and the head are left alone.

    Rounding is symmetric, to ±127 for 8 bits, and weights have a scale for each output channel. The model's own
    weights are never changed. It has no gradient, and no controls.

    Args:
        bits: The number of bits in a rounded weight, from 2 to 32.
        inputs: How a layer's input is scaled. "token" gives each token its own scale, and "tensor" gives all the one
            that calibration finds, clipping what lies beyond. None rounds the weights alone.
        input_bits: The number of bits in a rounded input. By default, `bits`.
        calibration: The data, or the `Study`, that gives the inputs' ranges for "tensor", `smooth` and `keep_channels`.
            It runs on the bare model each time that this is applied. Pass a result of `channel_ranges` to measure
            once, or to measure under other interventions.
        smooth: Move the inputs' unevenness into the weights, as SmoothQuant does. True is a strength of 0.5.
        rotate: Turn each layer's input and weights by the same random orthogonal matrix, which spreads the outliers.
        keep: Layers whose weights and input stay in full precision, by their Hugging Face module names. Whole parts
            of a name match too, such as "down_proj" or "layers.11".
        keep_channels: In each layer, this many of the widest input channels stay in full precision with their weights.
        only: Round just these layers, named as in `keep`.
        layers: Round just these blocks.
        seed: Fixes the rotation.
    """
    strength: float | None = smooth
    if isinstance(smooth, bool):
        strength = USUAL_SMOOTHING if smooth else None
    scheme = Scheme.of(bits, inputs, input_bits)
    scheme = replace(scheme, smooth=strength, rotate=rotate, keep_channels=keep_channels, seed=seed)
    return Quantized(scheme, calibration, keep, only, layers)
