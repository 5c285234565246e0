"""Grey images of more than eight bits, which Pillow would clip to black or white."""

import numpy as np
from jaxtyping import Shaped, UInt8

from mechfourier.core.errors import InputError, warn

_OVERSHOOT = 0.05  # Resizing leaves floats a little outside their range.
_DARKEST_PEAK = 1 / 32


def eight_bit(name: str, pixels: Shaped[np.ndarray, "height width"]) -> UInt8[np.ndarray, "height width"]:
    """The same greys from 0 to 255. Floats and 32-bit integers come on several scales, and get the least that fits."""
    if pixels.dtype.itemsize == 2:
        if 0 < pixels.max() < 257:
            warn(f"{name} has 16 bits but no value above {pixels.max()}, so it is black. Save it with 8 bits.")
        return (pixels // 257).astype(np.uint8)
    scaled = pixels.astype(np.float64) * 255 / _white(name, pixels)
    return (scaled + 1e-3).clip(0, 255).astype(np.uint8)  # A float32 may fall just short of its level.


def _white(name: str, pixels: np.ndarray) -> int:
    if pixels.dtype.kind == "f":
        scales, slack = (1, 255, 65535), _OVERSHOOT
    else:
        scales, slack = (255, 65535, np.iinfo(pixels.dtype).max), 0
    low, high = float(pixels.min()), float(pixels.max())
    for white in scales:
        fits = low >= -slack * white and high <= (1 + slack) * white
        if fits and (white == scales[0] or high >= _DARKEST_PEAK * white):
            return white
    raise InputError(
        f"{name} has values from {low:g} to {high:g}, so it is not clear which is black and which is white. "
        "Save it with 8 bits, or as floats from 0 to 1."
    )
