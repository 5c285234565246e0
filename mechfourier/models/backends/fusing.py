"""Stand-ins that compute what a part of a model does, with less work, wherever nothing looks inside that part."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from mechfourier.models.backends.parts import unwrapped
from mechfourier.models.backends.torch_internals import is_hooked, is_untouched, modules_under
from mechfourier.models.families import Family
from mechfourier.models.products import faster_linear, linear_with_gelu


class StandIn(NamedTuple):
    """A value for one of an object's attributes, for the length of a pass."""

    owner: Any
    name: str
    value: Any


def is_watched_inside(component: nn.Module) -> bool:
    """Whether a part of a Bridge has a hook on any of its own points but its output."""
    parts = component._modules.items()
    return any(
        is_hooked(part) and isinstance(part, HookPoint) and name != "hook_out"
        for name, part in parts
        if part is not None
    )


def as_hugging_face(component: Any) -> StandIn:
    """Have a part of a Bridge call the module that it wraps, and not spell it out step by step."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        output = component.original_component.forward(*args, **kwargs)
        if isinstance(output, Tensor):
            return component.hook_out(output)
        return component.hook_out(output[0]), *output[1:]

    return StandIn(component, "forward", forward)


def bare(linear: Any) -> nn.Module:
    """A linear layer of a Bridge, without its wrapper if no hook is on that."""
    is_watched = is_hooked(linear) or any(map(is_hooked, linear._modules.values()))
    return linear if is_watched else linear.original_component


def split_projections(attention: Any, family: Family, n_heads: int) -> Iterator[StandIn]:
    """Where a Bridge has split a fused projection, its own parts hold the hooks and any weights that a user changed."""
    if len(family.qkv) != 1:
        return
    parts = [bare(part) for part in (attention.q, attention.k, attention.v)]
    groups = n_heads if family.qkv_by_head else 1

    def joined(x: Tensor) -> Tensor:
        return torch.cat([part(x).reshape(*x.shape[:2], groups, -1) for part in parts], dim=-1).flatten(2)

    whole = bare(attention.qkv) if "qkv" in attention._modules else None
    projection = whole if _are_views(parts, whole) else joined
    for path, value in ((family.qkv[0], projection), (family.attn_proj, bare(attention.o))):
        yield StandIn(attention.original_component, path.rpartition(".")[2], value)


def _are_views(parts: list[Any], whole: Any) -> bool:
    """Whether some layers are still just the columns of a fused one, so that one product gives what they all do."""
    if type(whole) is not Conv1D or any(type(part) is not nn.Linear or part.bias is None for part in parts):
        return False
    if any(is_hooked(layer) or "forward" in vars(layer) for layer in (whole, *parts)):
        return False
    columns = zip(parts, whole.weight.chunk(len(parts), 1), whole.bias.chunk(len(parts)), strict=True)
    return all(part.weight.is_set_to(weight.T) and part.bias.is_set_to(bias) for part, weight, bias in columns)


def gelu_in_product(mlp: Any) -> Iterator[StandIn]:
    """Have GPT-2's MLP apply its GELU as it multiplies, unless something looks at the values between the two."""
    if type(mlp).__name__ != "GPT2MLP" or "forward" in vars(mlp):  # The user has put in their own.
        return
    is_standard = type(unwrapped(mlp.c_fc)) is Conv1D and type(mlp.act) is NewGELUActivation
    if is_standard and all(map(is_untouched, modules_under(mlp.c_fc, mlp.act))):
        yield StandIn(mlp, "forward", partial(_mlp_with_gelu_in_product, mlp))


def _mlp_with_gelu_in_product(mlp: Any, x: Tensor) -> Tensor:
    neurons = linear_with_gelu(unwrapped(mlp.c_fc), x)
    return type(mlp).forward(mlp, x) if neurons is None else mlp.dropout(mlp.c_proj(neurons))


def only_at(linear: nn.Module, needed: Bool[Tensor, "batch pos"]) -> StandIn:
    """Have a linear layer multiply only the vectors at these positions, in each copy of the batch."""
    return StandIn(linear, "forward", partial(_at_some, faster_linear(linear) or linear.forward, needed.flatten()))


def _at_some(usual: Callable[[Tensor], Tensor], needed: Tensor, x: Tensor) -> Tensor:
    vectors = x.flatten(0, -2)
    if len(vectors) % len(needed):
        return usual(x)
    chosen = needed.repeat(len(vectors) // len(needed))
    # The others get a copy of a real result, which any edit can take. Zeros could turn into NaN there.
    sources = (chosen.cumsum(0) - 1).clamp(min=0).to(x.device)
    return usual(vectors[chosen.to(x.device)]).index_select(0, sources).unflatten(0, x.shape[:-1])
