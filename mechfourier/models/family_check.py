"""Holding a family's row to what the model computes, since hooks on the wrong modules would still run."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mechfourier.core.errors import InputError
from mechfourier.models.backends.parts import norm_of, weight_of
from mechfourier.models.dataflow import Call
from mechfourier.models.families import Family
from mechfourier.models.hooked import find_module
from mechfourier.models.precision import agree


def check_family(calls: dict[str, Call], family: Family, plain: PreTrainedModel) -> None:
    """Refuse a family whose modules did not do, in these calls, what it says that they do."""
    n_layers = len(find_module(plain.base_model, family.blocks))
    for layer in range(n_layers):
        _check_block(calls, family.at(layer), f"{family.blocks}.{layer}", plain)
    first, last = calls[f"{family.blocks}.0"], calls[f"{family.blocks}.{n_layers - 1}"]
    if (path := family.embedding_norm) and not agree(_call(calls, path, plain).output, first.input, plain.dtype):
        raise InputError(f"the output of embedding_norm={path!r} does not enter the first block")
    if (path := family.final_norm) and not agree(_call(calls, path, plain).input, last.output, plain.dtype):
        raise InputError(f"final_norm={path!r} is not given the last block's output")
    for path in filter(None, (family.embedding_norm, family.final_norm)):
        _check_norm(calls[path], path, family, plain)


def _call(calls: dict[str, Call], path: str, plain: PreTrainedModel) -> Call:
    find_module(plain.base_model, path)
    if path not in calls:
        raise InputError(f"{path} is never called")
    return calls[path]


def _check_block(calls: dict[str, Call], family: Family, path: str, plain: PreTrainedModel) -> None:
    block, dtype = _call(calls, path, plain), plain.dtype
    names = (family.norms, family.writers("attn"), family.writers("mlp"), [family.attention])
    norms, attn, mlp, (attention,) = ([_call(calls, f"{path}.{name}", plain) for name in own] for own in names)
    for name, norm in zip(family.norms, norms, strict=True):
        _check_norm(norm, f"{path}.{name}", family, plain)
    if norms[0].order > norms[-1].order or attn[0].order > mlp[0].order:
        raise InputError("the modules that it names for attention run after those for the MLP")
    if family.post_norm:
        adds_up = (
            _is_sum(norms[0].input, block.input, attn, dtype)
            and _is_sum(norms[-1].input, norms[0].output, mlp, dtype)
            and agree(norms[-1].output, block.output, dtype)
        )
    else:
        adds_up = _is_sum(block.output, block.input, attn + mlp, dtype)
    if not adds_up:
        raise InputError(
            f"with post_norm={family.post_norm}, the outputs of {[*names[1], *names[2]]} do not add up to "
            f"what {path} does to the residual stream"
        )
    if family.has_heads and family.pattern_index not in attention.patterns:
        raise InputError(f"attention={family.attention!r} returns no pattern at index {family.pattern_index}")


def _is_sum(total: Tensor, start: Tensor, writers: list[Call], dtype: torch.dtype) -> bool:
    """Whether `total` is `start` and what the modules wrote. Each may have a constant factor, as Granite's do."""
    parts = [start, *(writer.output for writer in writers)]
    if any(part.shape != total.shape for part in parts):
        return False
    columns = torch.stack(parts, dim=-1).flatten(0, 1)
    factors = torch.linalg.lstsq(columns, total.reshape(-1, 1)).solution
    return agree((columns @ factors).reshape(total.shape), total, dtype)


def _check_norm(call: Call, path: str, family: Family, plain: PreTrainedModel) -> None:
    if not (kind := norm_in(call, plain)):
        raise InputError(f"{path} is not a norm that computes a LayerNorm or an RMSNorm")
    if kind != "gainless" and (kind == "offset") != family.gain_offset:
        raise InputError(f"{path} does not have gain_offset={family.gain_offset}")


def norm_in(call: Call, plain: PreTrainedModel) -> str | None:
    """A norm's gain: its "weight", one plus that ("offset"), or none ("gainless"). None if the module is no norm."""
    if isinstance(call.module, nn.Identity):  # It stands where a block has no norm.
        return "gainless"
    width, weight = plain.config.hidden_size, weight_of(call.module)
    if any(call.module.children()) or not call.input.shape[-1] == call.output.shape[-1] == width:
        return None
    if (norm := norm_of(call.module, width, plain.device, plain.dtype)) is None:
        return None
    return "gainless" if weight is None else "weight" if norm.gain.equal(weight.cpu().double()) else "offset"
