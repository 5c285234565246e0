"""The formats that people deploy. Each is rounded by the code of the library that makes it."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from reprlib import repr as brief
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechfourier.core.errors import InputError, import_extra
from mechfourier.core.fingerprint import fingerprint
from mechfourier.models.precision import widened

LLAMA_CPP, COMPRESSED_TENSORS, TORCHAO = "llama.cpp", "compressed-tensors", "torchao"
MAX_BITS = 32
NF4_GROUP = 64
library = partial(import_extra, extra="formats")


@dataclass(frozen=True)
class Format:
    """A way to store a weight matrix, and perhaps to round what it multiplies.

    Attributes:
        name: What recipes and messages call it.
        weights: Rounds a matrix `[out, in]`, and returns it in at least fp32.
        inputs: Rounds each token's input, or all of them on one scale if it is also given their largest magnitude.
            None where only the weights are rounded.
        value_bits: The bits of each weight itself.
        scale_bits: The bits that a group of weights shares.
        group: How many neighbours in a row make a group. None is the whole row.
        by_row: No row's rounding depends on another row.
        tools: The tools that can make it, the usual one first, each with its own name for the format.
    """

    name: str
    weights: Callable[[Tensor], Tensor] = field(repr=False)
    inputs: Callable[..., Tensor] | None = field(default=None, repr=False)
    value_bits: float = math.nan
    scale_bits: float = 0
    group: int | None = None
    by_row: bool = True
    tools: Mapping[str, str] = field(default_factory=dict, compare=False)

    def bits(self, shape: tuple[int, int]) -> float:
        """The bits that it stores for each weight, scales included.

        Args:
            shape: That of the matrix, `(out, in)`.
        """
        return self.value_bits + self.scale_bits / (self.group or shape[1])

    def require_fit(self, width: int, owner: str) -> None:
        """Refuse a width that does not fall into whole groups, as the format's own tool does.

        Args:
            width: The length of a row.
            owner: Whose rows they are, for the message.
        """
        if self.group is not None and width % self.group:
            size = math.gcd(self.group, width)
            other = f"{self.name.split('_G')[0]}_G{size}" if _GROUPED.fullmatch(self.name) and size > 1 else None
            raise InputError(
                f"{self.name} rounds groups of {self.group}, which do not divide the {width} channels of {owner}. "
                f"Give it {'another format' if other is None else repr(other)}, or leave it in full precision."
            )


def rounded(x: Float[Tensor, "*row width"], limit: Tensor | None = None, *, bits: int) -> Float[Tensor, "*row width"]:
    """The nearest of the evenly spaced values from `-limit` to `limit`: 255 of them for 8 bits.

    Without a limit, each row has its own largest magnitude as one.
    """
    x, top = widened(x), 2 ** (bits - 1) - 1
    limit = x.abs().amax(-1, keepdim=True) if limit is None else limit.to(x)
    step = (limit / top).clamp(min=torch.finfo(x.dtype).tiny)
    return (x / step).round_().clamp_(-top, top).mul_(step)


def integers(bits: int) -> Format:
    """The plain grid, which needs no library. No kernel that is in wide use takes inputs of under 8 bits."""
    tools = {COMPRESSED_TENSORS: "W8A8", TORCHAO: "W8A8"} if bits == 8 else {}
    return Format(f"int{bits}", partial(rounded, bits=bits), partial(rounded, bits=max(bits, 8)), bits, 16, tools=tools)


def _by_gguf(name: str, weight: Tensor) -> Tensor:
    gguf = library("gguf")
    kind = gguf.GGMLQuantizationType[name]
    packed = gguf.quants.quantize(weight.detach().float().cpu().contiguous().numpy(), kind)
    return torch.from_numpy(gguf.quants.dequantize(packed, kind)).to(widened(weight[:0]))


def _by_compressed_tensors(args: Any, x: Tensor, limit: Tensor | None = None) -> Tensor:
    x, tools = widened(x), library("compressed_tensors.quantization")
    groups = x.unflatten(-1, (-1, args.group_size or x.shape[-1]))
    low, high = (groups.amin(-1), groups.amax(-1)) if limit is None else (-limit.to(x), limit.to(x))
    overall = tools.utils.generate_gparam(low.min(), high.max()) if args.strategy == "tensor_group" else None
    scale, zero_point = tools.utils.calculate_qparams(low, high, args, overall)
    return tools.fake_quantize(x, scale, zero_point, args, overall)


def _mxfp4(weight: Tensor) -> Tensor:
    kind = library("torchao.prototype.mx_formats.mx_tensor").MXTensor
    packed = kind.to_mx(weight.float().contiguous(), torch.float4_e2m1fn_x2)
    return packed.dequantize(torch.float32).to(widened(weight[:0]))


def nf4_scale_group(size: int) -> int:
    """How many of NF4's scales are in turn rounded together: 256, unless that would leave some over."""
    return math.gcd(size // NF4_GROUP, 256)


def _nf4(weight: Tensor) -> Tensor:
    pack = library("torchao.quantization").to_nf4
    return pack(widened(weight).contiguous(), NF4_GROUP, nf4_scale_group(weight.numel())).get_original_weight()


def _by_function(function: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
    own = widened(weight).clone(memory_format=torch.contiguous_format)  # The function may work in place.
    result = function(own)
    if not isinstance(result, Tensor) or result.shape != own.shape:
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"A format's function must return a tensor of its matrix's shape {list(own.shape)}, not {found}."
        )
    return result.to(own)


def preset(name: str) -> Any:
    """compressed-tensors's scheme of this name, which may end in a group size, as in "W4A16_G64"."""
    base, _, group = name.partition("_G")
    scheme = library("compressed_tensors.quantization").preset_name_to_scheme(base, targets=[])
    if group:
        scheme.weights.group_size = int(group)
    return scheme


def _from_preset(name: str, own_name: str) -> Format:
    scheme = preset(own_name)
    weights, inputs = scheme.weights, scheme.input_activations
    scale_bits = 16 if weights.scale_dtype is None else 8 * weights.scale_dtype.itemsize
    is_in_torchao = weights.scale_dtype is None or name == "NVFP4"
    return Format(
        name,
        partial(_by_compressed_tensors, weights),
        None if inputs is None else partial(_by_compressed_tensors, inputs),
        weights.num_bits,
        scale_bits + (0 if weights.symmetric else weights.num_bits),
        weights.group_size,
        by_row=weights.strategy != "tensor_group",
        tools=dict.fromkeys((COMPRESSED_TENSORS, TORCHAO)[: 1 + is_in_torchao], own_name),
    )


_GGUF = {"Q4_0": (4, 16), "Q4_1": (4, 32), "Q5_0": (5, 16), "Q5_1": (5, 32), "Q8_0": (8, 16)}
_PRESETS = {"FP8": "FP8_DYNAMIC", "NVFP4": "NVFP4A16", "MXFP4A16": "MXFP4A16", "W8A8": "W8A8"}
_GROUPED = re.compile(r"(W4A16|W4A16_ASYM|W8A16)(_G[1-9][0-9]{0,4})?")
_IN_TORCHAO = {
    "MXFP4": Format("MXFP4", _mxfp4, None, 4, 8, 32, tools={LLAMA_CPP: "mxfp4"}),
    "NF4": Format("NF4", _nf4, None, 4, 8 + 32 / 256, NF4_GROUP, by_row=False, tools={TORCHAO: "NF4"}),
}
NAMES = (*_GGUF, "int8", *_PRESETS, "W4A16", "W4A16_ASYM", "W8A16", *_IN_TORCHAO)


def as_format(given: Any) -> Format:
    """The `Format` of a name such as "Q4_0", or of a function of a weight matrix, whose `bits` it takes if it has any.

    Args:
        given: The name, in any case, or the function.
    """
    if isinstance(given, Format):
        return given
    if callable(given):
        label = f"{getattr(given, '__name__', type(given).__name__)} #{fingerprint(given)}"
        return Format(label, partial(_by_function, given), value_bits=getattr(given, "bits", math.nan), by_row=False)
    name = given.upper() if isinstance(given, str) else ""
    if name in (f"INT{bits}" for bits in range(2, MAX_BITS + 1)):
        return integers(int(name[3:]))
    if name in _GGUF:
        library("gguf")
        return Format(name, partial(_by_gguf, name), None, *_GGUF[name], 32, tools={LLAMA_CPP: name.lower()})
    if name in _PRESETS or _GROUPED.fullmatch(name):
        return _from_preset(name, _PRESETS.get(name, name))
    if name in _IN_TORCHAO:
        library("torchao")
        return _IN_TORCHAO[name]
    reason = "gguf's Python package cannot make it" if re.match(r"Q\d_K|IQ\d", name) else "it is not known"
    raise InputError(
        f"The format {brief(given)} cannot be used: {reason}. Choose from {', '.join(NAMES)}, "
        "or give a function of a weight matrix."
    )
