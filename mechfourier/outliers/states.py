"""Reading hidden states of texts, images and audio, without their padding."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechfourier.core.edit import Edit, Point
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.models.backends import Backend
from mechfourier.models.forward import read
from mechfourier.models.precision import widened

EMBEDDING_LAYER = -1
"""What tables call the state before the first block."""


def stream_points(backend: Backend) -> dict[int, Point]:
    """The hidden state after the embedding and after each block, by layer."""
    return {EMBEDDING_LAYER: Point("embed")} | {layer: Point("resid", layer) for layer in backend.layers()}


def read_states(
    samples: Samples, batch: SampleBatch, points: Sequence[Point], edits: Sequence[Edit] = ()
) -> dict[Point, Tensor]:
    """Activations in at least fp32, on the CPU."""
    states: dict[Point, Tensor] = {}
    readers = {point: lambda x, point=point: states.update({point: widened(x).cpu()}) for point in points}
    read(samples.backend, batch.inputs, readers, edits=edits)
    return states


def real_positions(batch: SampleBatch, state: Tensor) -> Bool[Tensor, "batch pos"]:
    return torch.ones(state.shape[:2], dtype=torch.bool) if batch.real is None else batch.real


def ordinary_positions(samples: Samples, batch: SampleBatch, state: Tensor) -> Bool[Tensor, "batch pos"]:
    """Neither padding nor a special token. An image's first position is its class token."""
    if batch.ordinary is not None:
        return batch.ordinary
    return real_positions(batch, state) & (torch.arange(state.shape[1]) >= (samples.backend.modality == "image"))


def read_stream(samples: Samples, batch: SampleBatch) -> Float[Tensor, "layer batch pos d_model"]:
    """The hidden states at all the `stream_points`."""
    points = list(stream_points(samples.backend).values())
    states = read_states(samples, batch, points)
    return torch.stack([states[point] for point in points])
