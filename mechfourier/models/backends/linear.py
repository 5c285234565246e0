"""A model's linear layers, and a way into the matrix products that compute them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from mechfourier.models.backends.torch_internals import replaced

Multiply = Callable[[Tensor, Tensor], Tensor]
"""From inputs `[..., in]` and weights `[out, in]` to the layer's output, with its bias added."""
Detour = Callable[[Tensor, Tensor, Multiply], Tensor]
"""Is given a product's inputs and weights, and returns its output. It may multiply others in their place."""

_FUSED = ["q_proj k_proj v_proj", "query key value", "q_lin k_lin v_lin", "q k v", "q_a_proj kv_a_proj_with_mqa"]
_FUSED += ["gate_proj up_proj", "w1 w3", "wi_0 wi_1", "in_proj_qkv in_proj_z", "in_proj_b in_proj_a"]
_DETOURS: WeakKeyDictionary[nn.Module, dict[str, list[Detour]]] = WeakKeyDictionary()


class Product(ABC):
    """One `x @ weight.T + bias` in a forward pass.

    Attributes:
        module: The module that returns the result.
        attribute: Its name for the weights.
        unembeds: The result is the logits over the vocabulary.
    """

    def __init__(self, module: nn.Module, attribute: str = "weight", *, unembeds: bool = False) -> None:
        self.module, self.attribute, self.unembeds = module, attribute, unembeds

    @abstractmethod
    def weight(self) -> Float[Tensor, "*expert outputs inputs"]:
        """The weights, without their graph."""

    def times(self, x: Tensor, weight: Tensor) -> Tensor:
        """The product of other inputs and weights, with no bias, as the latest pass would have made it."""
        return linear(x, weight)

    @contextmanager
    def through(self, detour: Detour, *, first: bool = False) -> Iterator[None]:
        """Compute the product by way of `detour`, after those that are there already or, with `first`, before them.

        Hooks on the input act before any detour, and hooks on the output after. No weight is ever written to.
        """
        detours = _DETOURS.setdefault(self.module, {}).setdefault(self.attribute, [])
        with ExitStack() as stack:
            if not detours:
                stack.enter_context(self._diverted())
            detours.insert(0 if first else len(detours), detour)
            stack.callback(detours.remove, detour)
            yield

    @abstractmethod
    def _diverted(self) -> AbstractContextManager[None]:
        """Have the model call `_compute`."""

    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None, as_usual: Callable[[], Tensor]) -> Tensor:
        def multiply(new_x: Tensor, new_weight: Tensor) -> Tensor:
            if new_x is x and new_weight is weight:
                return as_usual()
            return linear(new_x, new_weight, None if bias is None else bias.to(new_x.dtype)).to(weight.dtype)

        return self._by_detours(x, weight, multiply)

    def _by_detours(self, x: Tensor, weight: Tensor, multiply: Multiply) -> Tensor:
        for detour in reversed(_DETOURS[self.module].get(self.attribute, [])):
            multiply = partial(_take, detour, multiply)
        return multiply(x, weight)


def _take(detour: Detour, onward: Multiply, x: Tensor, weight: Tensor) -> Tensor:
    return detour(x, weight, onward)


class ModuleProduct(Product):
    """That of an `nn.Linear`, or of GPT-2's `Conv1D`."""

    module: Any

    def weight(self) -> Float[Tensor, "*expert outputs inputs"]:
        with align_module_device(self.module):
            return self._matrix().detach()

    def _matrix(self) -> Tensor:
        weight = getattr(self.module, self.attribute)
        return weight.T if isinstance(self.module, Conv1D) else weight

    def _diverted(self) -> AbstractContextManager[None]:
        # Under a device_map, accelerate's own forward brings the weights, and then calls the one that it replaced.
        name = "_old_forward" if "_old_forward" in vars(self.module) else "forward"
        usual = getattr(self.module, name)
        return replaced(self.module, name, partial(self._forward, usual))

    def _forward(self, usual: Callable[..., Tensor], x: Tensor, /, *_: Any) -> Tensor:
        return self._compute(x, self._matrix(), self.module.bias, partial(usual, x))


class Lookup(ModuleProduct):
    """That of an embedding, whose inputs are token ids. The module does the work, since some scale what they find."""

    def _forward(self, usual: Callable[..., Tensor], x: Tensor, /, *_: Any) -> Tensor:
        def look_up(ids: Tensor, table: Tensor) -> Tensor:
            with replaced(self.module, self.attribute, table):
                return usual(ids).to(weight.dtype)

        return self._by_detours(x, weight := self._matrix(), look_up)


def fused_name(name: str) -> str:
    """A name that is shared by the layers that a runtime such as vLLM joins into one matrix."""
    parent, _, last = name.rpartition(".")
    return next((f"{parent}.{own.replace(' ', '+')}" for own in _FUSED if last in own.split()), name)


@dataclass(frozen=True)
class LinearLayer:
    """A weight matrix of a model.

    Attributes:
        name: Its module's name in the Hugging Face checkpoint, if there is or was one.
        layer: Its block: -1 for the embeddings, and one more than the last for the head.
        products: What computes it: several with one input where TransformerLens has split a fused layer, and none
            where the model multiplies by the weights in a way of its own.
        input_names: What `linear_inputs` calls its input. The first is that of a product that runs.
    """

    name: str
    layer: int
    products: tuple[Product, ...] = ()
    input_names: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        """How many channels its input has."""
        return self.products[0].weight().shape[-1]

    @property
    def shape(self) -> tuple[int, int]:
        """That of its whole matrix, as `(out, in)`. The experts of a mixture count together."""
        return sum(own.numel() for own in self.weights()) // self.width, self.width

    @property
    def fused(self) -> str:
        """A name that it shares with the layers that vLLM would join it to."""
        return fused_name(self.name)

    @property
    def is_router(self) -> bool:
        """Whether it chooses among experts, or weighs one."""
        *_, last = parts = self.name.split(".")
        return "router" in parts or last == "shared_expert_gate" or (last == "gate" and not self.products)

    def weights(self) -> list[Tensor]:
        return [product.weight() for product in self.products]
