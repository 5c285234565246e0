"""Frozen values that say what to change and where, the controls that they must beat, and `patched`."""

from mechfourier.interventions.directions import OnDirections
from mechfourier.interventions.intervention import MODULES
from mechfourier.interventions.patch_from import patch_from
from mechfourier.interventions.patching import patched
from mechfourier.interventions.quantization.export import export
from mechfourier.interventions.quantization.formats import Format, as_format
from mechfourier.interventions.quantization.quantized import quantized
from mechfourier.interventions.quantization.rewiring import remembering
from mechfourier.interventions.quantization.screen import screen
from mechfourier.interventions.weights import zero_weights

__all__ = [
    "MODULES",
    "Format",
    "OnDirections",
    "as_format",
    "export",
    "patch_from",
    "patched",
    "quantized",
    "remembering",
    "screen",
    "zero_weights",
]
