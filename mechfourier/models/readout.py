"""The final norm and the unembedding, as linear algebra that has been checked against the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError
from mechfourier.models.backends import Backend
from mechfourier.models.forward import forward
from mechfourier.models.layout import Pass
from mechfourier.models.precision import agree_in_one_step
from mechfourier.models.record import evaluating, suspended

_PROBE_TOKENS = 3
_CHECKED: WeakKeyDictionary[Any, set[tuple[str, bool]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Readout:
    """For some tokens, `logits = (x / scale(x)) @ directions.T + bias`, before any soft cap.

    Attributes:
        directions: The tokens' rows of the unembedding, with the final norm's gain and centring folded in.
        bias: What the final norm's bias and the unembedding's add to each logit.
        raw: The rows of the unembedding as they are.
        centres: The norm subtracts the mean, as a LayerNorm does and an RMSNorm does not.
        eps: What the norm adds to the variance. None if there is no final norm, and so no scale.
    """

    directions: Float[Tensor, "token d_model"]
    bias: Float[Tensor, " token"]
    raw: Float[Tensor, "token d_model"]
    centres: bool
    eps: float | None

    def scale(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        if self.eps is None:
            return torch.ones_like(x[..., :1])
        spread = x - x.mean(-1, keepdim=True) if self.centres else x
        return (spread.square().mean(-1, keepdim=True) + self.eps).sqrt()

    def logits(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch token"]:
        return (x / self.scale(x)) @ self.directions.to(x).T + self.bias.to(x)


def readout(backend: Backend, token_ids: Sequence[int]) -> Readout:
    """The readout of these tokens. A model that it would misdescribe is refused, on a short run the first time."""
    backend.require_head("Reading the residual stream as logits", "causal")
    if backend.post_norm:
        raise _not_a_sum(backend)
    if _first_time(backend, "stream"):
        _check_stream(backend)
    return _build(backend, token_ids)


def _check_stream(backend: Backend) -> None:
    """Refuse a model whose writes do not sum to its residual, or whose last residual does not give its logits."""
    logits, states = _probe(backend, backend.points(("embed", *backend.writers(), "resid")))
    later = slice(min(1, len(logits) - 1), None)  # The first token's huge activations would hide a mismatch.
    logits, states = logits[later], {point: x[later] for point, x in states.items()}
    stream = states[Point("embed")]
    for layer in backend.layers():
        terms = torch.stack([stream, *(states[Point(site, layer)] for site in backend.writers())])
        terms *= backend.carried(Point("attn", layer), layer)
        stream = states[Point("resid", layer)]
        if not agree_in_one_step(terms.sum(0), stream, backend.dtype, terms=terms):
            raise _not_a_sum(backend)
    ids = range(min(256, logits.shape[-1]))
    ours = _build(backend, ids).logits(stream.double())
    if cap := backend.soft_cap:
        ours = cap * torch.tanh(ours / cap)
    theirs = logits[:, : len(ids)]
    ours, centred = (x - x.mean(-1, keepdim=True) for x in (ours, theirs))  # Folding centres the unembedding.
    if not agree_in_one_step(ours, centred, backend.dtype, terms=theirs):
        raise _no_final_norm(backend)
    _CHECKED[backend.model].add(("stream", backend.folded))


def require_linear_writers(backend: Backend, site: str) -> None:
    """Refuse a model whose "head" or "neuron" site does not add up to its module's output."""
    if not _first_time(backend, site):
        return
    module = "attn" if site == "head" else "mlp"
    _, states = _probe(backend, backend.points((site, module)))
    for point in backend.points([site]):
        total = states[point].flatten(1) @ backend.projection(point).cpu().float()
        written = states[Point(module, point.layer)]
        # Differences between positions leave the bias out.
        if not agree_in_one_step(total.diff(dim=0), written.diff(dim=0), backend.dtype, terms=written):
            raise InputError(
                f"The {site}s of {backend.name} do not add up to what layer {point.layer} writes, because a norm or a "
                "scale follows them. Use mf.fourier_lens, which reads whole modules."
            )
    _CHECKED[backend.model].add((site, backend.folded))


def _first_time(backend: Backend, check: str) -> bool:
    return (check, backend.folded) not in _CHECKED.setdefault(backend.model, set())


def _build(backend: Backend, token_ids: Sequence[int]) -> Readout:
    raw, offsets = backend.token_vectors("unembedding", token_ids), backend.unembedding_bias()
    if raw.shape[1] != backend.d_model:
        raise _no_final_norm(backend)
    bias = raw.new_zeros(len(raw)) if offsets is None else offsets[list(token_ids)].cpu().double()
    factor = backend.logit_factor
    if (norm := backend.final_norm()) is None:
        return Readout(raw * factor, bias * factor, raw, centres=False, eps=None)
    directions = raw * (norm.gain * factor)
    if norm.centres:
        directions = directions - directions.mean(-1, keepdim=True)
    return Readout(directions, (bias + raw @ norm.bias) * factor, raw, norm.centres, norm.eps)


def _probe(backend: Backend, points: Sequence[Point]) -> tuple[Tensor, dict[Point, Tensor]]:
    """The bare model's logits and activations on a few arbitrary tokens."""
    tokens = (5 + torch.arange(min(_PROBE_TOKENS, backend.context))) % backend.vocab_size
    states: dict[Point, Tensor] = {}
    readers = {point: lambda x, point=point: states.update({point: x[0].float().cpu()}) for point in points}
    with suspended(backend), evaluating(backend):
        logits = forward(backend, Pass(tokens[None]), readers=readers)
    return logits[0].float().cpu(), states


def _not_a_sum(backend: Backend) -> InputError:
    return InputError(
        f"The attention and MLP outputs of {backend.name} do not sum to its residual stream, as happens with "
        "post-norm blocks. A lens or a filter would misread it."
    )


def _no_final_norm(backend: Backend) -> InputError:
    return InputError(
        f"The logits of {backend.name} are not a final norm and an unembedding of its last residual, "
        "so its layers cannot be read as logits."
    )
