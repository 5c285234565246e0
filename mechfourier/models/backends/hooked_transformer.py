"""TransformerLens 3's `HookedTransformer`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechfourier.core.edit import NORM_SITES, Point
from mechfourier.core.errors import InputError
from mechfourier.models.backends.base import Backend, Hook, Watched
from mechfourier.models.backends.fusing import StandIn
from mechfourier.models.backends.linear import LinearLayer, Product
from mechfourier.models.backends.linear_parameters import (
    hugging_face_name,
    parameter_inputs,
    parameter_layers,
    products_of,
)
from mechfourier.models.backends.parts import weight_of
from mechfourier.models.backends.prefixes import PaddedPrefixes, Prefixes
from mechfourier.models.norms import Norm
from mechfourier.models.products import tanh_gelu


class HookedTransformer(Backend):
    """It has no hook point after a norm's gain and bias, so there the norm's own module is tapped."""

    @property
    def folded(self) -> bool:
        return str(self.model.cfg.normalization_type).endswith("Pre")

    def tap(self, point: Point) -> nn.Module:
        if point.site not in NORM_SITES:
            return super().tap(point)
        self.require_site(point.site)
        return self._norm_module(point)

    def exported(self, point: Point, function: Callable[..., Tensor]) -> Hook:
        if point.site not in NORM_SITES:
            return super().exported(point, function)
        norm = self.norm(point)

        def before_gain(x: Tensor, hook: Any = None) -> Tensor:
            """Works back from the wanted output to the value before the gain and bias."""
            output = x * norm.gain.to(x) + norm.bias.to(x)
            change = function(output) - output
            if bool(change[..., norm.gain == 0].any()):
                raise InputError(f"{hook.name} cannot undo a bias whose gain is zero. Use mf.patched for this model.")
            return x + change / torch.where(norm.gain == 0, 1, norm.gain).to(x)

        prefix = "" if point.layer is None else f"blocks.{point.layer}."
        return f"{prefix}{point.site}.hook_normalized", before_gain

    def watched(self) -> Watched:
        # run_with_hooks calls forward directly, so only inner modules see a pass.
        return Watched(self.model.embed, tuple(self.blocks), self.model.unembed)

    def linear_inputs(self) -> dict[str, Product]:
        return parameter_inputs(self.model)

    def linear_layers(self) -> list[LinearLayer]:
        return parameter_layers(self.model)

    def norm(self, point: Point) -> Norm:
        module, ones = self._norm_module(point), torch.ones(self.d_model, dtype=torch.float64)
        gain, bias = weight_of(module, "w"), weight_of(module, "b")
        return Norm(
            gain=ones if gain is None else gain.cpu().double(),
            bias=0 * ones if bias is None else bias.cpu().double(),
            centres="RMS" not in type(module).__name__,
            eps=float(self.model.cfg.eps),
        )

    def unembedding_bias(self) -> Float[Tensor, " token"] | None:
        return weight_of(self.unembedding, "b_U")

    def projection_name(self, layer: int) -> str:
        return hugging_face_name(self.model, "out", layer) or super().projection_name(layer)

    def prefixes(self, length: int) -> type[Prefixes] | None:
        config = self.model.cfg
        adaptive = getattr(config, "use_dynamic_ntk_rope", False) or getattr(config, "use_logn_attn", False)
        plain_positions = config.positional_embedding_type in ("standard", "rotary") and not adaptive
        is_exact = plain_positions and not config.use_local_attn and config.attention_dir == "causal"
        return PaddedPrefixes if is_exact else None

    def _product(self, block: Any, site: str) -> Product:
        return products_of(block)["o" if site == "head" else "out"]

    def _kernels(self) -> Iterable[StandIn]:
        unfused = [own for own in self.modules if getattr(vars(own).get("act_fn"), "__name__", "") == "gelu_new"]
        return [StandIn(module, "act_fn", tanh_gelu) for module in unfused]
