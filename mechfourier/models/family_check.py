"""Holding a family's row to what the model computes, since hooks on the wrong modules would still run."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mechfourier.core.errors import InputError
from mechfourier.models.backends.parts import norm_of, weight_of
from mechfourier.models.families import Family
from mechfourier.models.hooked import find_module
from mechfourier.models.precision import agree


@dataclass(frozen=True)
class _Call:
    """What a module was given and what it returned, with one row for each token."""

    module: nn.Module
    input: Tensor
    output: Tensor
    returned: Any
    order: int


class _MisfitError(Exception):
    """Says which of a family's entries is wrong."""


@torch.no_grad()
def check_family(plain: PreTrainedModel, family: Family, trial_input: Tensor) -> None:
    """Run the model once, and refuse a family whose modules do not do what it says that they do."""
    plain.set_attn_implementation("eager")  # No other implementation returns the pattern.
    try:
        calls = _calls(plain, family, trial_input)
        n_layers = len(find_module(plain.base_model, family.blocks))
        for layer in range(n_layers):
            _check_block(calls, family, f"{family.blocks}.{layer}", plain)
        first, last = calls[f"{family.blocks}.0"], calls[f"{family.blocks}.{n_layers - 1}"]
        if family.embedding_norm and not agree(calls[family.embedding_norm].output, first.input, plain.dtype):
            raise _MisfitError(f"the output of embedding_norm={family.embedding_norm!r} does not enter the first block")
        if family.final_norm and not agree(calls[family.final_norm].input, last.output, plain.dtype):
            raise _MisfitError(f"final_norm={family.final_norm!r} is not given the last block's output")
        for path in filter(None, (family.embedding_norm, family.final_norm)):
            _check_norm(calls[path], path, family, plain)
    except _MisfitError as misfit:
        raise InputError(
            f"The family registered for {plain.config.model_type!r} does not fit this model: {misfit}. "
            "print(model) lists its modules. Register the right ones, and load it again."
        ) from None


def _calls(plain: PreTrainedModel, family: Family, trial_input: Tensor) -> dict[str, _Call]:
    base, calls = plain.base_model, dict[str, _Call]()
    paths = [path for path in (family.embedding_norm, family.final_norm) if path]
    parts = [*family.norms, family.attention, family.attn_proj, family.mlp_proj, *(family.write_norms or ())]
    for layer in range(len(find_module(base, family.blocks))):
        paths += [f"{family.blocks}.{layer}", *(f"{family.blocks}.{layer}.{part}" for part in parts)]

    def note(path: str, module: nn.Module, args: Any, kwargs: Any, returned: Any) -> None:
        given = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        output = returned if isinstance(returned, Tensor) else returned[0]
        input_rows, output_rows = (x.flatten(0, -2).to("cpu", torch.float64, copy=True) for x in (given, output))
        calls[path] = _Call(module, input_rows, output_rows, returned, len(calls))

    with ExitStack() as stack:
        for path in dict.fromkeys(paths):
            stack.enter_context(find_module(base, path).register_forward_hook(partial(note, path), with_kwargs=True))
        plain(**{plain.main_input_name: trial_input})
    if idle := [path for path in paths if path not in calls]:
        raise _MisfitError(f"{idle[0]} is never called")
    return calls


def _check_block(calls: dict[str, _Call], family: Family, path: str, plain: PreTrainedModel) -> None:
    block, dtype = calls[path], plain.dtype
    norms = [calls[f"{path}.{name}"] for name in family.norms]
    writers = family.write_norms or (family.attn_proj, family.mlp_proj)
    attn, mlp = (calls[f"{path}.{name}"] for name in writers)
    for name, norm in zip(family.norms, norms, strict=True):
        _check_norm(norm, f"{path}.{name}", family, plain)
    if norms[0].order > norms[-1].order or attn.order > mlp.order:
        raise _MisfitError("the modules that it names for attention run after those for the MLP")
    if family.post_norm:
        adds_up = (
            _is_sum(norms[0].input, block.input, [attn.output], dtype)
            and _is_sum(norms[-1].input, norms[0].output, [mlp.output], dtype)
            and agree(norms[-1].output, block.output, dtype)
        )
    else:
        adds_up = _is_sum(block.output, block.input, [attn.output, mlp.output], dtype)
    if not adds_up:
        raise _MisfitError(
            f"with post_norm={family.post_norm}, the outputs of {writers[0]!r} and {writers[1]!r} do not add up to "
            f"what {path} does to the residual stream"
        )
    returned = calls[f"{path}.{family.attention}"].returned
    has_pattern = isinstance(returned, tuple) and len(returned) > family.pattern_index
    pattern = returned[family.pattern_index] if has_pattern else None
    if not isinstance(pattern, Tensor) or pattern.ndim != 4 or pattern.min() < 0 or pattern.sum(-1).max() > 1.05:
        raise _MisfitError(f"attention={family.attention!r} returns no pattern at index {family.pattern_index}")


def _is_sum(total: Tensor, start: Tensor, writes: list[Tensor], dtype: torch.dtype) -> bool:
    """Whether `total` is `start` and the writes. Each may have a constant factor, as Granite's do."""
    if any(part.shape != total.shape for part in (start, *writes)):
        return False
    parts = torch.stack([part.flatten() for part in (start, *writes)], dim=1)
    factors = torch.linalg.lstsq(parts, total.reshape(-1, 1)).solution
    return agree((parts @ factors).reshape(total.shape), total, dtype)


def _check_norm(call: _Call, path: str, family: Family, plain: PreTrainedModel) -> None:
    if isinstance(call.module, nn.Identity):
        return
    width, weight = call.input.shape[-1], weight_of(call.module)
    if call.output.shape != call.input.shape or (weight is not None and weight.shape != (width,)):
        raise _MisfitError(f"{path} is not a norm")
    norm = norm_of(call.module, width, plain.device, plain.dtype)
    if norm is None or (weight is not None and not norm.gain.equal(weight.cpu().double() + family.gain_offset)):
        raise _MisfitError(f"{path} is neither a LayerNorm nor an RMSNorm with gain_offset={family.gain_offset}")
