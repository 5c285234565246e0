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
from mechfourier.models.anatomy import Anatomy, weight_of
from mechfourier.models.forward import Pass, forward
from mechfourier.models.hooks import evaluating, suspended
from mechfourier.models.precision import agree

_FINAL = Point("ln_final")
_CHECKED: WeakKeyDictionary[Any, set[tuple[str, bool]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Readout:
    """For some tokens, `logits = (x / scale(x)) @ directions.T + bias`, before any soft cap.

    Attributes:
        directions: The tokens' rows of the unembedding, with the final norm's gain and centring folded in.
        bias: What the final norm's bias and the unembedding's add to each logit.
        raw: The rows of the unembedding as they are.
        centres: The norm subtracts the mean, as a LayerNorm does and an RMSNorm does not.
        eps: What the norm adds to the variance.
    """

    directions: Float[Tensor, "token d_model"]
    bias: Float[Tensor, " token"]
    raw: Float[Tensor, "token d_model"]
    centres: bool
    eps: float

    def scale(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        spread = x - x.mean(-1, keepdim=True) if self.centres else x
        return (spread.square().mean(-1, keepdim=True) + self.eps).sqrt()

    def logits(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch token"]:
        return (x / self.scale(x)) @ self.directions.to(x).T + self.bias.to(x)


def readout(anatomy: Anatomy, token_ids: Sequence[int]) -> Readout:
    """The readout of these tokens. A model that it would misdescribe is refused."""
    anatomy.require_head("Reading the residual stream as logits", "causal")
    if anatomy.post_norm:
        raise _not_a_sum(anatomy)
    if _first_time(anatomy, "stream"):
        _check_stream(anatomy)
        _CHECKED[anatomy.model].add(("stream", anatomy.folded))
    return _build(anatomy, token_ids)


def require_linear_writers(anatomy: Anatomy, site: str) -> None:
    """Refuse a model whose "heads" or "neurons" do not add up to their module's output."""
    if not _first_time(anatomy, site):
        return
    module = "attn" if site == "heads" else "mlp"
    _, states = _probe(anatomy, anatomy.points((site, module)))
    for layer in anatomy.layers():
        total = states[Point(site, layer)].flatten(1) @ anatomy.projection(Point(site, layer)).cpu().float()
        # Differences between positions leave the bias out.
        if not agree(total.diff(dim=0), states[Point(module, layer)].diff(dim=0), anatomy.dtype):
            raise InputError(
                f"The {site} of {anatomy.name} do not add up to what layer {layer} writes, because a norm or a "
                "scale follows them. Use mf.fourier_lens, which reads whole modules."
            )
    _CHECKED[anatomy.model].add((site, anatomy.folded))


def _first_time(anatomy: Anatomy, check: str) -> bool:
    return (check, anatomy.folded) not in _CHECKED.setdefault(anatomy.model, set())


def _build(anatomy: Anatomy, token_ids: Sequence[int]) -> Readout:
    if anatomy.plain is None and anatomy.model.cfg.normalization_type is None:
        raise _no_final_norm(anatomy)
    try:
        norm = anatomy.norm(_FINAL)
    except AttributeError:
        raise _no_final_norm(anatomy) from None
    centres = not getattr(norm, "uses_rms_norm", "RMS" in type(norm).__name__)
    eps = next((e for name in ("eps", "variance_epsilon") if (e := getattr(norm, name, None)) is not None), 1e-5)
    gain, shift = anatomy.norm_weights(_FINAL)
    raw = anatomy.token_vectors("unembedding", token_ids)
    if raw.shape[1] != anatomy.d_model:
        raise _no_final_norm(anatomy)
    offsets = weight_of(anatomy.unembedding, "b_U" if anatomy.plain is None else "bias")
    bias = raw @ shift + (0 if offsets is None else offsets[list(token_ids)].cpu().double())
    directions = raw * gain
    if centres:
        directions = directions - directions.mean(-1, keepdim=True)
    factor = _logit_factor(anatomy)
    return Readout(directions * factor, bias * factor, raw, centres, float(eps))


def _logit_factor(anatomy: Anatomy) -> float:
    config = getattr(anatomy.plain, "config", None)
    return (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)


def _soft_cap(anatomy: Anatomy) -> float:
    if anatomy.plain is None:
        return max(anatomy.model.cfg.output_logits_soft_cap or 0.0, 0.0)
    return getattr(anatomy.plain.config, "final_logit_softcapping", None) or 0.0


def _probe(anatomy: Anatomy, points: Sequence[Point]) -> tuple[Tensor, dict[Point, Tensor]]:
    """The bare model's logits and activations on a few arbitrary tokens."""
    states: dict[Point, Tensor] = {}
    readers = {point: lambda x, point=point: states.update({point: x[0].float().cpu()}) for point in points}
    with suspended(anatomy), evaluating(anatomy):
        logits = forward(anatomy, Pass(torch.arange(5, 9)[None]), readers=readers)
    return logits[0].float().cpu(), states


def _check_stream(anatomy: Anatomy) -> None:
    logits, states = _probe(anatomy, anatomy.points(("resid_pre", "attn", "mlp", "resid")))
    stream = states[Point("resid_pre", 0)]
    for layer in anatomy.layers():
        # From the second token on: the first one's huge activations would hide a mismatch.
        total = stream + states[Point("attn", layer)] + states[Point("mlp", layer)]
        stream = states[Point("resid", layer)]
        if not agree(total[1:], stream[1:], anatomy.dtype):
            raise _not_a_sum(anatomy)
    ids = range(min(256, logits.shape[-1]))
    ours = _build(anatomy, ids).logits(stream.double())
    if cap := _soft_cap(anatomy):
        ours = cap * torch.tanh(ours / cap)
    if not agree(ours, logits[:, : len(ids)], anatomy.dtype, up_to_constant=True):
        raise _no_final_norm(anatomy)


def _not_a_sum(anatomy: Anatomy) -> InputError:
    return InputError(
        f"The attention and MLP outputs of {anatomy.name} do not sum to its residual stream, as happens with "
        "post-norm blocks and scaled writes. A lens or a filter would misread it."
    )


def _no_final_norm(anatomy: Anatomy) -> InputError:
    return InputError(
        f"The logits of {anatomy.name} are not a final norm and an unembedding of its last residual, "
        "so its layers cannot be read as logits."
    )
