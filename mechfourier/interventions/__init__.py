"""Frozen values that say what to change and where, the controls that they must beat, and `patched`."""

from mechfourier.interventions.directions import OnDirections
from mechfourier.interventions.intervention import MODULES
from mechfourier.interventions.patch_from import patch_from
from mechfourier.interventions.patching import patched
from mechfourier.interventions.quantization.quantized import quantized
from mechfourier.interventions.weights import zero_weights

__all__ = ["MODULES", "OnDirections", "patch_from", "patched", "quantized", "zero_weights"]
