"""What the engine needs of a model beyond its parts: to run it, and to follow a user's own calls."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from jaxtyping import Bool
from torch import Tensor, nn

from mechfourier.core.edit import Point
from mechfourier.models.backends.fusing import StandIn
from mechfourier.models.backends.linear import LinearLayer, Product
from mechfourier.models.backends.parts import Parts, unwrapped
from mechfourier.models.backends.prefixes import Prefixes
from mechfourier.models.backends.torch_internals import all_replaced
from mechfourier.models.products import LINEARS, faster_linear

Hook = tuple[Any, Callable[..., Any]]
"""A TransformerLens hook: a name or a filter of names, and a function of (activation, hook)."""


@dataclass(frozen=True)
class Watched:
    """Where the inputs of a user's own call can be seen.

    Attributes:
        tokens: The module that is called with the token ids.
        masks: Other modules that are called with the attention mask.
        end: A module that runs last, where the first does not enclose the whole pass.
    """

    tokens: nn.Module
    masks: tuple[nn.Module, ...] = ()
    end: nn.Module | None = None


class Backend(Parts):
    """A model that the engine can run.

    Attributes:
        resumes: Each block hands the later ones nothing but its output, so a pass can start at any layer.
    """

    resumes = True

    @property
    def generators(self) -> list[Any]:
        """The objects whose `generate` runs this model."""
        return [self.model]

    @property
    def checkpoints_gradients(self) -> bool:
        """Whether a backward pass would run its blocks again."""
        return False

    @abstractmethod
    def watched(self) -> Watched:
        """Where the inputs of a user's own call can be seen."""

    @abstractmethod
    def linear_inputs(self) -> dict[str, Product]:
        """A product that reads each input of a linear layer, the head's too, by this kind of model's own names."""

    @abstractmethod
    def linear_layers(self) -> list[LinearLayer]:
        """Every weight matrix in the blocks, as the Hugging Face model names and fuses them."""

    def exported(self, point: Point, function: Callable[..., Tensor]) -> Hook:
        """A function of a point's activation as an ordinary hook."""
        self.tap(point)
        return self.hook_name(point), function

    def run(self, main: Tensor, options: dict[str, Any]) -> Tensor:
        """The logits, or the last hidden state where there is no head."""
        return self.model(self._placed(main), **{name: self._placed(value) for name, value in options.items()})

    def prefixes(self, length: int) -> type[Prefixes] | None:
        """How prompts of up to this length can share their prefixes exactly, if they can."""
        return None

    def fused(self, needed: Bool[Tensor, "batch pos"] | None = None) -> AbstractContextManager[None]:
        """Run on fused kernels wherever no hook that is in place looks inside, so add the hooks first.

        If only the `needed` positions are read, the last block's output may be anything at the others.
        """
        narrowed = () if needed is None else self._narrowed(needed)
        return all_replaced([*self._kernels(), *self.fast_linears(self.modules), *narrowed])

    def fast_linears(self, modules: Iterable[nn.Module]) -> list[StandIn]:
        """The faster products of those of these modules that have one."""
        head = unwrapped(self.unembedding) if self.head in ("causal", "masked") else None
        faster = (
            (module, faster_linear(module, is_head=module is head)) for module in modules if type(module) in LINEARS
        )
        return [StandIn(module, "forward", forward) for module, forward in faster if forward is not None]

    def _kernels(self) -> Iterable[StandIn]:
        return ()

    def _narrowed(self, needed: Tensor) -> Iterable[StandIn]:
        return ()

    def _placed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self.device, self.dtype if value.is_floating_point() else None)
