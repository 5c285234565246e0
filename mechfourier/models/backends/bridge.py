"""TransformerLens's `TransformerBridge`, around a Hugging Face model or around one of its own."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import nn

from mechfourier.core.edit import Point
from mechfourier.core.errors import InputError
from mechfourier.models.backends.base import Backend, Watched
from mechfourier.models.backends.fusing import StandIn, as_hugging_face, bare, is_watched_inside, split_projections
from mechfourier.models.backends.hugging_face import AroundHuggingFace
from mechfourier.models.backends.linear import LinearLayer, ModuleProduct, Product
from mechfourier.models.backends.linear_modules import module_inputs, module_layers
from mechfourier.models.backends.parts import unwrapped
from mechfourier.models.backends.torch_internals import modules_under
from mechfourier.models.families import Family
from mechfourier.models.norms import Norm
from mechfourier.models.versions import bridge_fault

# Where a Bridge has no such matrix, it gives the usual short names to other things, such as the whole MLP's output.
_AT_MATRICES = {
    "head": "attn.o.hook_in",
    "neuron": "mlp.out.hook_in",
    "query": "attn.q.hook_out",
    "key": "attn.k.hook_out",
    "value": "attn.v.hook_out",
}


def _is_folded(bridge: Any) -> bool:
    return bool(vars(bridge).get("_weights_processed"))  # Nothing public changes in compatibility mode.


def _product_in(block: Any, site: str) -> Product:
    return ModuleProduct(unwrapped(block.attn.o if site == "head" else block.mlp.out))


class Bridge(AroundHuggingFace):
    """A Bridge from `boot_transformers`."""

    def __init__(self, model: Any, family: Family | None = None) -> None:
        if hasattr(model.original_model, "merge_and_unload"):
            raise InputError("This Bridge wraps an unmerged adapter, so its logits are wrong. Use mf.load(adapter=).")
        if fault := bridge_fault():
            raise InputError(f"This Bridge is refused: {fault}. Or load the model with mf.load(...).")
        super().__init__(model, family)

    @property
    def folded(self) -> bool:
        return _is_folded(self.model)

    def final_norm(self) -> Norm | None:
        # Not by the family, so that a decoder that only TransformerLens knows can be read too.
        return self.norm(Point("ln_final")) if hasattr(self.model, "ln_final") else None

    def _product(self, block: Any, site: str) -> Product:
        return _product_in(block, site)

    def _kernels(self) -> Iterable[StandIn]:
        yield from super()._kernels()
        yield from (as_hugging_face(part) for part in self._wrapped_parts if not is_watched_inside(part))

    def _fused_attention(self) -> Iterable[StandIn]:
        yield from super()._fused_attention()
        yield from (StandIn(owner, name, bare(linear)) for owner, name, linear in self._wrapped_linears)
        for attention in self._attentions:
            yield as_hugging_face(attention)
            yield from split_projections(attention, self.family, self.n_heads)

    @cached_property
    def _wrapped_parts(self) -> list[nn.Module]:
        """The norms, which a Bridge spells out, and the MLPs, around which it only keeps books."""
        kinds = ("NormalizationBridge", "RMSNormalizationBridge", "MLPBridge") if self._is_built_in else ()
        return [module for module in self.modules if type(module).__name__ in kinds]

    @cached_property
    def _wrapped_linears(self) -> list[tuple[nn.Module, str, Any]]:
        """Each wrapper of a linear layer, after the Hugging Face module that calls it and its name there."""
        owners = [module for module in self.modules if type(module).__module__.startswith("transformers.")]
        children = [(owner, name, child) for owner in owners for name, child in owner._modules.items()]
        return [found for found in children if type(found[-1]).__name__ == "LinearBridge"]

    def _needs_pattern(self, attention: Any) -> bool:
        return is_watched_inside(attention)

    def _hook_names(self, site: str) -> tuple[str, ...]:
        if site in _AT_MATRICES:
            return (_AT_MATRICES[site],)
        if self._follows_write(site):
            return (f"{site}_post.hook_out",)
        if site == "attn" and not self.post_norm:
            return (*super()._hook_names(site), "linear_attn.hook_out", "conv.hook_out")
        if site == "ln_final" and self.modality == "audio":
            return ("ln_final.hook_out", "embed_ln.hook_out")  # Its name for Wav2Vec2's outer norm, wherever that is.
        return super()._hook_names(site)

    def _norm_module(self, point: Point) -> nn.Module:
        if point.layer is None and self.modality == "audio":
            return self.model.embed_ln
        if self._follows_write(point.site):
            return getattr(self.blocks[point.layer or 0], f"{point.site}_post")
        return super()._norm_module(point)

    def _follows_write(self, site: str) -> bool:
        """Whether this is one of a block's only norms, and acts on a module's output, as in OLMo 2."""
        return site in ("ln1", "ln2") and self.family.norms[0] in self.family.writers("attn")


class NativeBridge(Backend):
    """A Bridge from `boot_native`, as small models are built. It often has no tokenizer and no norms."""

    @property
    def folded(self) -> bool:
        return _is_folded(self.model) and bool(self.norm_sites())

    @cached_property
    def modules(self) -> list[nn.Module]:
        return modules_under(self.model, self.model.original_model)

    def watched(self) -> Watched:
        return Watched(self.model.original_model)

    def linear_inputs(self) -> dict[str, Product]:
        return module_inputs(self.model.original_model, self.unembedding)

    def linear_layers(self) -> list[LinearLayer]:
        return module_layers(self.model.original_model, self.blocks)

    def _product(self, block: Any, site: str) -> Product:
        return _product_in(block, site)
