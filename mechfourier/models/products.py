"""Which of torch's fp32 matrix products a model runs on. Both are exact, and they differ only by rounding."""

import platform
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from mechfourier.core.errors import warn
from mechfourier.core.options import current_options

LINEARS = (nn.Linear, Conv1D)
_ZEN_5 = 26  # The processor's family number.
_SMALLEST_SIDE = 16
_LEAST_WORK = 2**24
"""Tokens times squared width, for each thread, from which the gain outweighs sending every operation through Python."""
_THIN = range(2, 25)  # Rows.
_LARGE_LAYER, _WIDE_HEAD = 2**19, 2**23  # Weights. Smaller ones are not worth a choice.
ALIGNMENT = 32
"""Bytes. A weight that is mapped from a file may start anywhere, and products of a few rows are then much slower."""
_TOLERANCE = 1e-5

_IS_EXACT: dict[tuple[int, ...], bool] = {}

tanh_gelu = partial(nn.functional.gelu, approximate="tanh")
"""One kernel, where GPT-2 spells it out in eight operations."""


def fastest_products(device: torch.device, dtype: torch.dtype, tokens: int, width: int) -> AbstractContextManager[Any]:
    """Multiply as fast as this processor can, forwards and backwards. No module or weight is touched or copied.

    `tokens` is how many a pass holds, and the other arguments describe the model.
    """
    return OneDnnProducts() if _gains(device, dtype, tokens, width) else nullcontext()


def _gains(device: torch.device, dtype: torch.dtype, tokens: int, width: int) -> bool:
    can_use = device.type == "cpu" and dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)
    is_worth_it = tokens * width**2 >= _LEAST_WORK * torch.get_num_threads()
    return can_use and is_worth_it and current_options().fast and prefers_onednn()


def tokens_in(main: Tensor) -> int:
    """About how many vectors a model's input makes. An image or a clip has one for a few hundred of its values."""
    return main.numel() // (512 if main.is_floating_point() else 1)


@cache
def prefers_onednn() -> bool:
    """Whether oneDNN is the faster here. It goes by the processor and not by a timing, so that runs agree."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and outgrows_mkl(_processor())


def is_fast_at_bf16(device: str | None) -> bool:
    """Whether the device, by default a GPU if there is one, has units for bf16 products."""
    if device != "cpu" and torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return "avx512_bf16" in _processor()


@cache
def _processor() -> str:
    """Its description, where torch has both products to choose from."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return ""
    listing = Path("/proc/cpuinfo")
    return listing.read_text("utf-8") if listing.exists() else platform.processor()


def faster_linear(layer: Any, *, is_head: bool = False) -> Callable[[Tensor], Tensor] | None:
    """A `forward` for one of the `LINEARS`, if there is a faster one.

    On AMD's processors MKL is slow for a matrix as wide as a vocabulary, and shares a few rows badly between threads.
    """
    if "forward" in vars(layer) or "AuthenticAMD" not in _processor():
        return None
    size, is_aligned = layer.weight.numel(), layer.weight.data_ptr() % ALIGNMENT == 0
    gains = size >= _WIDE_HEAD if is_head else size >= _LARGE_LAYER and is_aligned and torch.get_num_threads() > 1
    if not (gains and layer.weight.is_cpu and torch.backends.mkldnn.enabled and current_options().fast):
        return None
    return partial(_linear, layer, range(1, sys.maxsize) if is_head else _THIN)


def _linear(layer: Any, faster_for: range, x: Tensor) -> Tensor:
    product = _layer_by_onednn(layer, x) if x.shape[:-1].numel() in faster_for else None
    return type(layer).forward(layer, x) if product is None else product


def linear_with_gelu(layer: Any, x: Tensor) -> Tensor | None:
    """One of the `LINEARS` and `tanh_gelu` as one kernel, or None where that is no faster."""
    gains = _gains(x.device, x.dtype, x.shape[:-1].numel(), x.shape[-1])
    return _layer_by_onednn(layer, x, gelu=True) if gains else None


def _layer_by_onednn(layer: Any, x: Tensor, *, gelu: bool = False) -> Tensor | None:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    matrix = layer.weight if type(layer) is Conv1D else layer.weight.T
    product = _by_onednn(x.reshape(-1, x.shape[-1]), matrix, layer.bias, gelu=gelu)
    return None if product is None else product.unflatten(0, x.shape[:-1])


def outgrows_mkl(processor: str) -> bool:
    """Whether a processor, as Linux or Windows describes it, has 512-bit units that torch's default leaves half idle.

    MKL uses AVX2 on all of AMD's. That fills their units up to Zen 4, and in the mobile Zen 5.
    """
    family = re.search(r"family\W+(\d+)", processor, re.IGNORECASE)
    return "AuthenticAMD" in processor and "Ryzen AI" not in processor and int(family[1] if family else 0) >= _ZEN_5


class OneDnnProducts(TorchDispatchMode):
    """Sends matrix products to oneDNN. It works below autograd, so it reaches every backend and the backward pass."""

    def __torch_dispatch__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (function is torch.ops.aten.mm.default or function is torch.ops.aten.addmm.default) and not kwargs:
            *bias, left, right = args
            if len(left) >= _SMALLEST_SIDE and (product := _by_onednn(left, right, *bias)) is not None:
                return product
        return function(*args, **(kwargs or {}))


def _by_onednn(
    left: Float[Tensor, "row inner"],
    right: Float[Tensor, "inner column"],
    bias: Tensor | None = None,
    *,
    gelu: bool = False,
) -> Float[Tensor, "row column"] | None:
    """`left @ right + bias`, or None where the default is the better. Each shape's first row is held to the default."""
    operands = (left, right) if bias is None else (left, right, bias)
    if not all(x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided for x in operands):
        return None
    if min(right.shape) < _SMALLEST_SIDE or (bias is not None and bias.shape != right.shape[1:]):
        return None
    if not (right.is_contiguous() or right.T.is_contiguous()):  # oneDNN would take a kernel a thousand times slower.
        if len(left) < 4 * _SMALLEST_SIDE:
            return None
        right = right.contiguous() if right.stride(1) == 1 else right.T.contiguous().T
    if _IS_EXACT.get(kind := (*right.shape, *right.stride(), gelu)) is False:
        return None
    bias = None if bias is None else bias.contiguous()
    activation, variant = ("gelu", "tanh") if gelu else ("none", "")
    product = torch.ops.mkldnn._linear_pointwise(left, right.T, bias, activation, [], variant)
    if kind not in _IS_EXACT:
        wanted = left[0] @ right + (0 if bias is None else bias)
        size = wanted.norm() + left[0].norm() * right.norm() / len(right) ** 0.5  # As if no terms cancelled.
        _IS_EXACT[kind] = not (product[0] - (tanh_gelu(wanted) if gelu else wanted)).norm() > _TOLERANCE * size
        if not _IS_EXACT[kind]:
            warn("oneDNN's products are not fp32 here, so torch's default ones are used, which is slower.")
            return None
    return product
