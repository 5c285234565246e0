"""The matrices of a mixture of experts, which Hugging Face stacks in two parameters of one module."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import linear

from mechfourier.models.backends.linear import ModuleProduct

_ROUTES: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()


class ExpertProduct(ModuleProduct):
    """Its weights are `[expert, out, in]`, and its input has a row for each token at each of its experts."""

    def times(self, x: Tensor, weight: Tensor) -> Tensor:
        output, routes = x.new_empty(len(x), weight.shape[1]), _ROUTES[self.module]
        for expert in routes.unique().tolist():
            output[routes == expert] = linear(x[routes == expert], weight[expert])
        return output

    def _matrix(self) -> Tensor:
        return super()._matrix().mT if self.module.is_transposed else super()._matrix()

    def _forward(
        self,
        _usual: Callable[..., Tensor],
        x: Float[Tensor, "token width"],
        chosen: Int[Tensor, "token slot"],
        shares: Float[Tensor, "token slot"],
    ) -> Float[Tensor, "token width"]:
        _ROUTES[self.module] = chosen.flatten()
        first, second = expert_products(self.module)
        hidden = self.module._apply_gate(first._routed(x.repeat_interleave(chosen.shape[1], 0)))
        return (second._routed(hidden).unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)

    def _routed(self, x: Tensor) -> Tensor:
        bias = getattr(self.module, f"{self.attribute}_bias")[_ROUTES[self.module]] if self.module.has_bias else 0
        return self._by_detours(x, self._matrix(), lambda rows, weight: (self.times(rows, weight) + bias).to(x.dtype))


def expert_products(module: Any) -> list[ExpertProduct]:
    """Those of a module that holds gated experts in the usual way. Any other has none."""
    is_usual = vars(module).get("has_gate") and not vars(module).get("has_post_expert_norm")
    return list(map(partial(ExpertProduct, module), ("gate_up_proj", "down_proj"))) if is_usual else []
