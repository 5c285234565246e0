"""The block that the grokking preset trains, as a function of its weights.

Only the last position is scored, so this computes nothing else, at a third of the cost of the whole model. The weights
have TransformerLens's names and shapes, and `mf.load` builds the whole model from them.
"""

import math
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding

Weights = dict[str, Tensor]

_POSITIONS = 3
_ATTENTION, _MLP = "blocks.0.attn.", "blocks.0.mlp."


def config_of(modulus: int, width: int, heads: int, neurons: int) -> dict[str, Any]:
    """TransformerLens's settings for one block without norms, which reads `[a, b, =]`."""
    sizes = {"n_layers": 1, "d_model": width, "n_heads": heads, "d_head": width // heads, "d_mlp": neurons}
    tokens = {"n_ctx": _POSITIONS, "d_vocab": modulus + 1, "d_vocab_out": modulus}
    return {**sizes, **tokens, "act_fn": "relu", "normalization_type": None}


def initial_weights(config: dict[str, Any], scale: float, generator: torch.Generator) -> Weights:
    """Normal weights with a standard deviation of `scale / √width`."""
    width, heads, d_head, neurons = (config[name] for name in ("d_model", "n_heads", "d_head", "d_mlp"))
    shapes = {
        "embed.W_E": (config["d_vocab"], width),
        "pos_embed.W_pos": (_POSITIONS, width),
        **{f"{_ATTENTION}W_{part}": (heads, width, d_head) for part in "QKV"},
        f"{_ATTENTION}W_O": (heads, d_head, width),
        f"{_MLP}W_in": (width, neurons),
        f"{_MLP}W_out": (neurons, width),
        "unembed.W_U": (width, config["d_vocab_out"]),
    }
    return {name: torch.randn(shape, generator=generator) * scale / math.sqrt(width) for name, shape in shapes.items()}


def zero_biases(config: dict[str, Any]) -> Weights:
    """TransformerLens's model has biases, which are not trained."""
    shapes = {
        **{f"{_ATTENTION}b_{part}": (config["n_heads"], config["d_head"]) for part in "QKV"},
        f"{_ATTENTION}b_O": (config["d_model"],),
        f"{_MLP}b_in": (config["d_mlp"],),
        f"{_MLP}b_out": (config["d_model"],),
        "unembed.b_U": (config["d_vocab_out"],),
    }
    return {name: torch.zeros(shape) for name, shape in shapes.items()}


def last_logits(weights: Weights, tokens: Int[Tensor, "pair 3"]) -> Float[Tensor, "pair answer"]:
    """The logits at "=", which is the last token of the vocabulary."""
    # Keys and values depend only on a token and its position, so they are computed once for each and looked up.
    inputs = (weights["embed.W_E"][:, None] + weights["pos_embed.W_pos"]).flatten(0, 1)
    slots = tokens * _POSITIONS + torch.arange(_POSITIONS, device=tokens.device)
    query = einsum(inputs[-1], weights[f"{_ATTENTION}W_Q"], "width, head width d -> head d")
    keys, values = (
        einsum(inputs, weights[f"{_ATTENTION}W_{part}"], "slot width, head width d -> slot head d") for part in "KV"
    )
    scores = (keys * query).sum(-1) / math.sqrt(query.shape[-1])
    pattern = embedding(slots, scores).softmax(1)
    heads = (pattern[..., None] * embedding(slots, values.flatten(1)).unflatten(-1, query.shape)).sum(1)
    residual = inputs[-1] + heads.flatten(1) @ weights[f"{_ATTENTION}W_O"].flatten(0, 1)
    residual = residual + (residual @ weights[f"{_MLP}W_in"]).relu() @ weights[f"{_MLP}W_out"]
    return residual @ weights["unembed.W_U"]
