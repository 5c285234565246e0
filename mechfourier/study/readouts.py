"""The readout that a model has while an intervention edits its final norm."""

from dataclasses import replace

import torch
from torch import Tensor

from mechfourier.core.edit import Edit, Point
from mechfourier.core.errors import InputError
from mechfourier.models.backends import Backend
from mechfourier.models.readout import Readout
from mechfourier.models.record import active_edits

_FINAL_NORM = Point("ln_final")
_FAR = 1e4  # Beyond any limit that values are clipped to.


def under_active_edits(backend: Backend, intact: Readout) -> Readout:
    """Zeroing dimensions is linear, and so can be folded into the unembedding. An edit that is not is refused."""
    edits = [edit for edit in active_edits(backend) if _FINAL_NORM in edit.points]
    if not edits or (norm := backend.final_norm()) is None:
        return intact
    raw, bias = intact.raw, intact.bias - backend.logit_factor * intact.raw @ norm.bias
    for edit in reversed(edits):
        matrix, offset = _as_affine(backend, edit)
        raw, bias = raw @ matrix.T, bias + backend.logit_factor * raw @ offset
    directions = raw * (norm.gain * backend.logit_factor)
    if norm.centres:
        directions = directions - directions.mean(-1, keepdim=True)
    return replace(intact, directions=directions, bias=bias + backend.logit_factor * raw @ norm.bias)


def _as_affine(backend: Backend, edit: Edit) -> tuple[Tensor, Tensor]:
    """The matrix and the offset with `edit(x) = x @ matrix + offset`."""
    if edit.examples is None and edit.positions in ("all", "last"):
        probe = _FAR * torch.randn(2, backend.d_model, generator=torch.Generator().manual_seed(0))
        inputs = torch.cat([torch.zeros(1, backend.d_model), torch.eye(backend.d_model), probe])
        with torch.no_grad():
            outputs = edit.function(inputs.to(backend.device, copy=True), _FINAL_NORM).cpu().double()
        offset, matrix = outputs[0], outputs[1:-2] - outputs[0]
        if torch.allclose(probe.double() @ matrix + offset, outputs[-2:], rtol=0, atol=1e-3 * _FAR):
            return matrix, offset
    raise InputError(
        f"{edit.label} changes the final norm's output, and not by one linear map, so the layers no longer add up to "
        "the logits. Leave the final norm out of it, with layers= or norms=."
    )
