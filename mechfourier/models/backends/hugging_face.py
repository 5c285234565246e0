"""Backends that hold a Hugging Face model: what they share, and the one whose hooks are our own."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from mechfourier.core.edit import Point
from mechfourier.models.backends.base import Backend, Watched
from mechfourier.models.backends.fusing import StandIn, gelu_in_product, only_at
from mechfourier.models.backends.linear import LinearLayer, ModuleProduct, Product
from mechfourier.models.backends.linear_modules import module_inputs, module_layers, walk
from mechfourier.models.backends.parts import HOOK_NAMES, unwrapped, weight_of
from mechfourier.models.backends.prefixes import KeptCache, Prefixes, TreePrefixes
from mechfourier.models.backends.shared_attention import FEWEST_COPIES, SHARED_ATTENTION
from mechfourier.models.backends.torch_internals import all_replaced, is_diverted, is_hooked, modules_under
from mechfourier.models.families import (
    Family,
    context_length,
    family_of,
    is_registered,
    shares_prefixes,
    turns_by_length,
    unknown_family,
)
from mechfourier.models.hooked import find_module
from mechfourier.models.products import LINEARS, tanh_gelu
from mechfourier.models.versions import cache_argument

_HEADS = {
    "CausalLM": "causal",
    "LMHeadModel": "causal",
    "MaskedLM": "masked",
    "SequenceClassification": "classifier",
    "ImageClassification": "classifier",
    "CTC": "ctc",
}
_MODALITIES = {"input_ids": "text", "pixel_values": "image", "input_values": "audio", "input_features": "audio"}
_ATTENTION = "_attn_implementation_internal"


def head_of(model: Any) -> str:
    """What a Hugging Face model predicts: "causal", "masked", "classifier", "ctc" or "none"."""
    names = [kind.__name__ for kind in type(model).__mro__]
    return next((head for name in names for suffix, head in _HEADS.items() if name.endswith(suffix)), "none")


def _turn_rows_apart(
    rotary: Callable[..., tuple[Tensor, ...]], mask: Tensor, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    """Each row's rotary cosines and sines as it would have them alone, where they go by a batch's last position."""
    own = position_ids * mask[:, -position_ids.shape[1] :].to(position_ids)
    return tuple(map(torch.cat, zip(*(rotary(x, row[None], *args, **kwargs) for row in own), strict=True)))


class AroundHuggingFace(Backend):
    """A model whose `original_model` is a Hugging Face one."""

    def __init__(self, model: Any, family: Family | None = None) -> None:
        super().__init__(model)
        self._inner = model.original_model
        self._family: Family | None = family or vars(model).get("family") or family_of(self.config)
        self.head = head_of(self._inner)
        self.modality = _MODALITIES.get(self._inner.main_input_name, "unknown")
        self.post_norm = bool(self._family and self._family.post_norm)
        self.resumes = bool(self._family and self._family.resumes)

    @property
    def config(self) -> Any:
        return self._inner.config

    @property
    def context(self) -> int:
        return context_length(self.config, self._family)

    @property
    def vocab_size(self) -> int:
        return int(self.config.vocab_size)

    @property
    def family(self) -> Family:
        if self._family is None:
            raise unknown_family(self.config)
        return self._family

    @cached_property
    def modules(self) -> list[nn.Module]:
        return modules_under(self.model, self._inner)  # A Bridge does not list all of the model inside it.

    def module_names(self) -> dict[nn.Module, str]:
        split = {own.module: layer.name for layer in self.linear_layers() for own in layer.products}
        return {wrapper: name for name, wrapper, _ in walk(self._inner, "") if name} | split

    @property
    def generators(self) -> list[Any]:
        return [self.model, self._inner]

    @property
    def checkpoints_gradients(self) -> bool:
        return any(module.training and vars(module).get("gradient_checkpointing") for module in self.modules)

    @cached_property
    def has_experts(self) -> bool:
        return bool(self._family and self._family.experts) or super().has_experts

    @property
    def logit_factor(self) -> float:
        scale, divisor = getattr(self.config, "logit_scale", None), getattr(self.config, "logits_scaling", None)
        return (scale or 1.0) / (divisor or 1.0)

    @property
    def soft_cap(self) -> float:
        return getattr(self.config, "final_logit_softcapping", None) or 0.0

    def writers(self) -> tuple[str, ...]:
        return ("attn", "mlp")

    def norm_sites(self) -> tuple[str, ...]:
        outer = {"ln_final": self.family.final_norm, "embed_ln": self.family.embedding_norm}
        return (*("ln1", "ln2")[: len(self.family.norms)], *(site for site, path in outer.items() if path))

    def watched(self) -> Watched:
        return Watched(self._inner)

    def linear_inputs(self) -> dict[str, Product]:
        return module_inputs(self._inner, self.unembedding if self.head in ("causal", "masked") else None)

    def linear_layers(self) -> list[LinearLayer]:
        return module_layers(self._inner, self.blocks)

    def projection_name(self, layer: int) -> str:
        if self._family is None:
            return super().projection_name(layer)
        prefix = "" if self._inner.base_model is self._inner else f"{self._inner.base_model_prefix}."
        return f"{prefix}{self.family.blocks}.{layer}.{self.family.at(layer).mlp_proj}"

    def position_embeddings(self) -> Float[Tensor, "pos d_model"] | None:
        if not (path := self.family.position_embeddings):
            return None
        found = self._find(path)
        table = found.detach()[0] if isinstance(found, Tensor) else weight_of(found)
        return (table[-self.context :] if self.modality == "text" else table).cpu().float()

    def run(self, main: Tensor, options: dict[str, Any]) -> Tensor:
        stand_ins: list[tuple[Any, str, Any]] = []
        if turns_by_length(self.config) and (mask := options.get("attention_mask")) is not None:
            rotaries = [module for module in self.modules if "rope_type" in vars(module)]
            stand_ins = [(own, "forward", partial(_turn_rows_apart, own.forward, mask)) for own in rotaries]
        if self._shares_attention(cache := options.get(cache_argument()), len(main)):
            stand_ins += [(self.config, _ATTENTION, SHARED_ATTENTION), (cache, "is_read_directly", True)]
            options = options | {"prefix_cache": cache}
        with all_replaced(stand_ins):
            return super().run(main, {"use_cache": False} | options if self.head == "causal" else options)

    def _shares_attention(self, cache: Any, rows: int) -> bool:
        """Whether many copies follow the same prefixes, in a listed family whose attention nothing looks into."""
        if not isinstance(cache, KeptCache) or not cache.frozen or rows < FEWEST_COPIES * cache.trees:
            return False
        return family_of(self.config) is not None and getattr(self.config, _ATTENTION) == "sdpa"

    def prefixes(self, length: int) -> type[Prefixes] | None:
        return TreePrefixes if shares_prefixes(self.config, length, self._family) else None

    def _kernels(self) -> Iterable[StandIn]:
        yield from (StandIn(module, "forward", tanh_gelu) for module in self._unfused_gelus)
        if self.config.model_type == "gpt2" and self._is_built_in:
            for block in self.blocks[:-1]:  # The last gains more by being narrowed.
                yield from gelu_in_product(unwrapped(unwrapped(block).mlp))
        if self._fuses_attention():
            yield from self._fused_attention()

    def _fused_attention(self) -> Iterable[StandIn]:
        yield StandIn(self.config, _ATTENTION, "sdpa")

    @cached_property
    def _unfused_gelus(self) -> list[nn.Module]:
        return [module for module in self.modules if type(module) is NewGELUActivation]

    @property
    def _is_built_in(self) -> bool:
        """Whether its family is one on which the tests, or a trial as it loaded, have checked the fused kernels."""
        return bool(self._family and self._family.fuses) and not is_registered(self.config) and not self.folded

    def _fuses_attention(self) -> bool:
        """Whether attention can run as one kernel, which never holds the pattern and knows no soft cap."""
        is_capped = getattr(self.config, "attn_logit_softcapping", None)
        if not self._is_built_in or not self._inner._supports_sdpa or is_capped:
            return False
        return not any(map(self._needs_pattern, self._attentions))

    @cached_property
    def _attentions(self) -> list[Any]:
        return [block.attn for layer, block in enumerate(self.model.blocks) if self.family.at(layer).has_heads]

    def _needs_pattern(self, attention: Any) -> bool:
        return is_hooked(attention.hook_pattern)

    def _narrowed(self, needed: Tensor) -> Iterable[StandIn]:
        if not self._is_built_in or self.has_experts:
            return ()
        block, family = unwrapped(self.blocks[-1]), self.family.at(-1)
        mixing = set(modules_under(find_module(block, family.attention)))
        mixing.discard(unwrapped(find_module(block, family.attn_proj)))
        linears = [own for own in modules_under(block) if type(own) in LINEARS and own not in mixing]
        return () if any(map(is_diverted, linears)) else [only_at(linear, needed) for linear in linears]

    def _row(self, layer: int | None) -> Family | None:
        return self._family and self._family.at(layer)

    def _hook_names(self, site: str) -> tuple[str, ...]:
        if site == "attn" and self.post_norm:
            return ("attn.o.hook_out",)  # A Bridge's hook_attn_out comes after the addition and the norm here.
        return HOOK_NAMES[site]

    def _token_matrix(self, which: str) -> Tensor:
        return weight_of(self._inner.get_input_embeddings() if which == "embedding" else self.unembedding)

    def _find(self, path: Any) -> Any:
        return find_module(self._inner.base_model, path)


class HookedHuggingFace(AroundHuggingFace):
    """A `HookedModel`: the family's row says where each part is."""

    @property
    def folded(self) -> bool:
        return False

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return list(self._find(self.family.blocks))

    @property
    def unembedding(self) -> nn.Module:
        return self._inner.get_output_embeddings()

    def _product(self, block: Any, site: str) -> Product:
        family = self.family.at(self.blocks.index(block))
        return ModuleProduct(find_module(block, family.attn_proj if site == "head" else family.mlp_proj))

    def _lacks(self, point: Point) -> bool:
        is_block_norm = point.site in ("ln1", "ln2")[: len(self.family.norms)]
        return super()._lacks(point) or (is_block_norm and isinstance(self._norm_module(point), nn.Identity))

    def _norm_module(self, point: Point) -> nn.Module:
        if point.layer is not None:
            norms = self.family.at(point.layer).norms
            return find_module(self.blocks[point.layer], norms[("ln1", "ln2").index(point.site)])
        return self._find(self.family.final_norm if point.site == "ln_final" else self.family.embedding_norm)
