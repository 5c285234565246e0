"""Working out the family of a model that has no row, from what its modules hand to each other."""

from dataclasses import replace
from typing import Any

import torch
from einops import einsum
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mechfourier.core.errors import InputError
from mechfourier.models.backends.torch_internals import in_eval_mode
from mechfourier.models.dataflow import STREAM, Call, Dataflow, Terms
from mechfourier.models.families import Family, family_of, is_registered, unknown_family
from mechfourier.models.family_check import check_family, norm_in
from mechfourier.models.hooked import split_heads, use_eager_attention
from mechfourier.models.precision import agree
from mechfourier.models.reference import Reference

Calls = dict[str, Call]


def family_for(plain: PreTrainedModel, reference: Reference | None = None) -> Family:
    """A model's row, or else the one that a run shows. Any but a built-in one is checked on the trial input."""
    listed = family_of(plain.config)
    if listed is not None and not is_registered(plain.config):
        return listed
    reference = reference or Reference.of(plain)
    use_eager_attention(plain)
    try:
        with in_eval_mode(plain.modules()):
            blocks = listed.blocks if listed else _blocks_of(plain)
            flow = Dataflow(plain, blocks, reference.input_for(plain))
            family = listed or _family_in(flow, blocks, plain)
            if reference.output.isfinite().all():
                check_family(flow.calls, family, plain)
            return listed or replace(family, packs=_packs(plain, family, reference))
    except Exception as error:  # An unknown architecture can fail the trial in any way.
        if listed is None:
            raise unknown_family(plain.config, f", and a trial run does not show it: {error}") from error
        raise InputError(
            f"The family registered for {plain.config.model_type!r} does not fit this model: {error}. "
            "print(model) lists its modules. Register the right ones, and load it again."
        ) from error


def _blocks_of(plain: PreTrainedModel) -> str:
    count = getattr(plain.config, "num_hidden_layers", None)
    for path, module in plain.base_model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count and all(any(own.children()) for own in module):
            return path
    raise InputError("it has no list with a block for each layer")


def _family_in(flow: Dataflow, blocks: str, plain: PreTrainedModel) -> Family:
    calls, paths = flow.calls, [f"{blocks}.{layer}" for layer in range(plain.config.num_hidden_layers)]
    if not set(paths) <= set(calls):
        raise InputError("some of its blocks are never called")
    layers = tuple(_layer(_inside(calls, path), calls[path].terms, path, plain) for path in paths)
    if len({(len(own.norms), own.post_norm) for own in layers}) > 1:
        raise InputError("its blocks differ in how they are normalised")
    outside = {path: call for path, call in calls.items() if not path.startswith(f"{blocks}.")}
    last = [path for path, call in outside.items() if call.reads == {paths[-1]: 1} and norm_in(call, plain)]
    first = [path for path in calls[paths[0]].reads if path in outside and norm_in(outside[path], plain)]
    positions = next((path for path, call in outside.items() if _embeds_positions(call.module, plain)), None)
    return replace(
        layers[0],
        layers=layers,
        final_norm=next(iter(last), None),
        embedding_norm=next(iter(first), None),
        position_embeddings=positions,
        positions_skip_padding=positions is not None and calls[positions].module.padding_idx is not None,
        experts=any(own.experts for own in layers),
        resumes=flow.blocks_stand_alone,
    )


def _embeds_positions(module: nn.Module, plain: PreTrainedModel) -> bool:
    if not isinstance(module, nn.Embedding) or module is plain.get_input_embeddings():
        return False
    spare_rows = module.num_embeddings - getattr(plain.config, "max_position_embeddings", 0)
    return spare_rows in (0, 2) and module.embedding_dim == plain.config.hidden_size


def _inside(calls: Calls, block: str) -> Calls:
    """The calls in a block, with every path starting from it."""

    def relative(named: dict[str, Any]) -> dict[str, Any]:
        return {path.removeprefix(f"{block}."): value for path, value in named.items()}

    own = {path: call for path, call in calls.items() if path.startswith(f"{block}.")}
    return relative({path: replace(call, reads=relative(call.reads)) for path, call in own.items()})


def _layer(calls: Calls, output: Terms, path: str, plain: PreTrainedModel) -> Family:
    """One block, whose output has these terms."""
    output = {term.removeprefix(f"{path}."): factor for term, factor in output.items()}
    norms = [name for name, call in calls.items() if STREAM in call.reads and norm_in(call, plain)]
    if post_norm := len(output) == len(norms) == 1 and STREAM not in output:  # The last norm's output is the block's.
        norms += output
        output = {term: factor for name in norms for term, factor in calls[name].reads.items() if term not in norms}
    written = [name for name in calls if name in output]
    if not output.get(STREAM) or len(written) < 2 or len(written) + 1 != len(output):
        raise InputError(f"the output of {path} is not its input and what two modules write")
    # What the MLP's norm has seen is attention's. In a parallel block it has seen nothing.
    early = [name for name in written if any(name in calls[norm].reads for norm in norms[: 2 - post_norm])]
    attn, mlp = written[: len(early) or 1], written[len(early) or 1 :]
    norms = norms[:2] or [name for name in written if norm_in(calls[name], plain)]
    if not mlp or not norms or not all(_matrix_behind(calls, name) for name in attn):
        raise InputError(f"{path} does not have norms, attention with an output matrix, and an MLP")
    factors = {name: output[name] / output[STREAM] for name in written}
    first, neurons = norm_in(calls[norms[0]], plain), _matrix_behind(calls, mlp[0])
    return Family(
        blocks=path.rpartition(".")[0],
        norms=tuple(norms),
        **_attention(calls, [_matrix_behind(calls, name) for name in attn], plain),
        mlp_proj=neurons or mlp[0],
        experts=not neurons,
        writes={"attn": {name: factors[name] for name in attn}, "mlp": {name: factors[name] for name in mlp}},
        stream_factor=output[STREAM],
        post_norm=post_norm,
        gain_offset=first == "offset",
    )


def _matrix_behind(calls: Calls, writer: str) -> str:
    """The linear layer that a writer is, or that it norms or scales. It is empty if there is none."""
    call = calls[writer]
    paths = [writer, *call.reads] if len(call.reads) == 1 else [writer]
    return next((path for path in paths if path in calls and _is_linear(calls[path])), "")


def _is_linear(call: Call) -> bool:
    return isinstance(call.module, nn.Linear | Conv1D)


def _attention(calls: Calls, projections: list[str], plain: PreTrainedModel) -> dict[str, Any]:
    """The entries for what mixes a block's tokens, which may be a convolution or a recurrence."""
    attention = next((path for path, call in calls.items() if call.patterns), None)
    if attention is None:
        return {"attention": projections[0].partition(".")[0], "attn_proj": projections[0], "has_heads": False}
    projection = next((path for path in projections if path.split(".")[0] == attention.split(".")[0]), None)
    if projection is None:
        raise InputError(f"the output of {attention} is not the first thing that its block adds")
    (index, pattern), outputs = next(iter(calls[attention].patterns.items())), calls[projection].input
    found = {"attention": attention, "attn_proj": projection, "pattern_index": index}
    if len(pattern) != plain.config.num_attention_heads or outputs.shape[-1] % len(pattern):
        return found | {"has_heads": False}
    inner = {path: call for path, call in calls.items() if path.startswith(f"{attention}.") and _is_linear(call)}
    readers = {path: call.output for path, call in inner.items() if call.reads == calls[attention].reads != {}}
    return found | _qkv(readers, pattern, outputs[-1].unflatten(0, (len(pattern), -1)), plain.dtype)


def _qkv(readers: dict[str, Tensor], pattern: Tensor, heads: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """The entries for queries, keys and values, or none if the projections also make something else, such as a gate."""
    named = {path.rpartition(".")[2][0]: path for path in readers}
    if len(readers) == 3 and set(named) == set("qkv") and readers[named["q"]].shape[-1] == heads.numel():
        return {"qkv": tuple(named[letter] for letter in "qkv")}
    (n_heads, d_head), fused = heads.shape, next(iter(readers.values()), heads)
    groups, spare = divmod(fused.shape[-1] - heads.numel(), 2 * d_head)
    if len(readers) == 1 and groups > 0 and not spare and not n_heads % groups and len(fused) == pattern.shape[-1]:
        for by_head in (False, True):  # The layout whose values give the heads' outputs.
            values = split_heads(fused, n_heads, d_head, by_head=by_head)[2].repeat_interleave(n_heads // groups, 1)
            if agree(einsum(pattern, values, "head key, key head d -> head d"), heads, dtype):
                return {"qkv": tuple(readers), "qkv_by_head": by_head}
    return {}


def _packs(plain: PreTrainedModel, family: Family, reference: Reference) -> bool:
    """Whether the trial input, run backwards under a mask and position ids that undo that, gives the same logits."""
    only_attends = all(own.has_heads and len(own.writers("attn")) == 1 for own in family.layers)
    if not (only_attends and plain.can_generate() and plain.is_backend_compatible()):
        return False
    tokens = reference.input_for(plain).flip(1)
    positions = torch.arange(tokens.shape[1], device=tokens.device).flip(0)
    mask = (positions > positions[:, None]).to(plain.dtype) * torch.finfo(plain.dtype).min
    with torch.no_grad():
        output = plain(tokens, position_ids=positions[None], attention_mask=mask[None, None], use_cache=False)
    return reference.matches(output.logits.flip(1))
