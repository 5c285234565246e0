"""A model's sizes, sites and weights, by the same names whatever its kind."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn

from mechfourier.core.edit import NORM_SITES, OUTSIDE_BLOCKS, Indices, Point, as_indices, check_below
from mechfourier.core.errors import InputError
from mechfourier.data.tokenizing import output_size
from mechfourier.models.backends.linear import Product
from mechfourier.models.backends.torch_internals import modules_under
from mechfourier.models.families import Family
from mechfourier.models.norms import Norm, identify_norm

HOOK_NAMES = {
    "embed": ("blocks.0.hook_resid_pre",),
    "attn": ("hook_attn_out",),
    "mlp": ("hook_mlp_out",),
    "resid": ("hook_resid_post",),
    "head": ("attn.o.hook_in", "attn.hook_z"),
    "neuron": ("mlp.out.hook_in", "mlp.hook_post"),
    "pattern": ("attn.hook_pattern",),
    **{site: (f"attn.hook_{site[0]}",) for site in ("query", "key", "value")},  # Before any norm or rotary turn.
    **{site: (f"{site}.hook_out",) for site in NORM_SITES},
}


class Parts(ABC):
    """The named parts of a model, whichever class it is.

    Attributes:
        head: What it predicts: "causal", "masked", "classifier", "ctc" or "none".
        modality: "text", "image" or "audio".
        post_norm: Its norms come after the residual additions, as in BERT.
    """

    head = "causal"
    modality = "text"
    post_norm = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.n_layers: int = len(model.blocks)
        self.d_model: int = model.cfg.d_model
        self.n_heads: int = model.cfg.n_heads
        weights = (weight for weight in model.parameters() if weight.is_floating_point())
        first = next(weights)
        self.dtype: torch.dtype = first.dtype
        placed = next((weight for weight in weights if not weight.is_meta), None) if first.is_meta else first
        self.device: torch.device = torch.device("cpu") if placed is None else placed.device

    # What the model is.

    @property
    def name(self) -> str:
        """What messages and results call the model."""
        return str(self.model.cfg.model_name)

    @property
    def model_type(self) -> str:
        """What Hugging Face calls its architecture, or "" if it did not come from there."""
        if hasattr(getattr(self.model, "original_model", None), "config"):
            return str(self.config.model_type)
        kind = getattr(transformers, str(self.model.cfg.original_architecture), None)
        return "" if kind is None else str(kind.config_class.model_type)

    @property
    def has_tokenizer(self) -> bool:
        """Whether it can read text."""
        return self.model.tokenizer is not None

    @property
    def tokenizer(self) -> Any:
        """Its tokenizer. A model without one is refused."""
        if not self.has_tokenizer:
            raise InputError(f"{self.name} has no tokenizer, so it cannot read text.")
        return self.model.tokenizer

    @property
    def prepends_bos(self) -> bool:
        """Whether its prompts start with a BOS token."""
        return bool(self.has_tokenizer and self.model.cfg.default_prepend_bos)

    @property
    def context(self) -> int:
        """The most tokens that it takes."""
        return int(self.model.cfg.n_ctx)

    @property
    def vocab_size(self) -> int:
        """How many tokens it has embeddings for."""
        return int(self.model.cfg.d_vocab)

    @property
    def n_logits(self) -> int:
        """How many logits it gives at a position."""
        return output_size(self.model)

    @property
    def config(self) -> Any:
        """The Hugging Face config, which every classifier and every model of images or audio has."""
        raise InputError(f"{self.name} holds no Hugging Face model.")

    @property
    @abstractmethod
    def folded(self) -> bool:
        """Whether the norms' gains and biases have been folded into the other weights."""

    @cached_property
    def has_experts(self) -> bool:
        """Whether any of its MLPs is a mixture of experts."""
        return any("Expert" in kind.__name__ or "MoE" in kind.__name__ for kind in set(map(type, self.modules)))

    def require_unfolded(self, purpose: str) -> None:
        """Refuse a folded model, and say that `purpose` needs the norms' own weights."""
        if self.folded:
            raise InputError(
                f"{purpose} needs the norms' own gains and biases, but this model's are folded into its other weights. "
                "Load it with mf.load(...), with from_pretrained_no_processing, or without compatibility mode."
            )

    def require_head(self, purpose: str, *heads: str) -> None:
        """Refuse a model that has none of these heads, and say that `purpose` needs one."""
        if self.head not in heads:
            has = "no head" if self.head == "none" else f"a {self.head} head"
            raise InputError(f"{purpose} needs a {' or '.join(heads)} head, but {self.name} has {has}.")

    # Its points.

    def layers(self, layers: Indices | None = None) -> tuple[int, ...]:
        """The layers that a `layers=` argument names, checked. By default, all."""
        chosen = tuple(range(self.n_layers)) if layers is None else as_indices("layers", layers)
        if not chosen:
            raise InputError("layers= is empty. Leave it out to choose every layer.")
        check_below("layers", chosen, self.n_layers)
        return chosen

    def points(self, sites: Iterable[str], layers: Indices | None = None) -> tuple[Point, ...]:
        """Each of these sites in each of these layers, site by site."""
        chosen = self.layers(layers)
        wanted = [Point(site, layer) for site in sites for layer in ([None] if site in OUTSIDE_BLOCKS else chosen)]
        # A site that one layer lacks is passed over, unless that leaves nothing: `tap` then refuses it.
        return tuple([point for point in wanted if not self._lacks(point)] or wanted)

    @property
    def last_residual(self) -> Point:
        """The output of the last block."""
        return Point("resid", self.n_layers - 1)

    def depth(self, point: Point) -> int:
        """A point's layer: -1 before the blocks, and one more than the last after them."""
        if point.layer is not None:
            return point.layer
        return self.n_layers if point.site == "ln_final" else -1

    def hook_name(self, point: Point) -> str | None:
        """The TransformerLens name of a point, if it has one."""
        prefix = "" if point.layer is None else f"blocks.{point.layer}."
        names = (prefix + name for name in self._hook_names(point.site))
        return next((name for name in names if name in self._hook_points), None)

    def tap(self, point: Point) -> nn.Module:
        """The module whose output is the activation at a point."""
        self.require_site(point.site)
        if (name := self.hook_name(point)) is None or self._lacks(point):
            where = "" if point.layer is None else f" in layer {point.layer}"
            raise InputError(f"{self.name} has no {point.site!r} site{where}.")
        return self._hook_points[name]

    def require_site(self, site: str) -> None:
        """Refuse a site that this kind of model does not have."""
        if site in NORM_SITES and site not in self.norm_sites():
            raise InputError(f"{self.name} has no {site!r}. Its norms are {', '.join(self.norm_sites()) or 'none'}.")
        if site in ("mlp", "neuron") and "mlp" not in self.writers():
            raise InputError(f"{self.name} has attention only, and so no {site!r} site.")
        if site == "neuron" and self.has_experts:
            raise InputError(
                f"{self.name} is a mixture of experts, so its layers have no one set of neurons and no one output "
                "matrix. The site 'mlp' is what the experts write together."
            )

    def writers(self) -> tuple[str, ...]:
        """The sites of a block that add to the residual stream."""
        return ("attn",) if getattr(self.model.cfg, "attn_only", False) else ("attn", "mlp")

    def units(self, point: Point) -> int:
        """How many heads or neurons a layer has."""
        return self.n_heads if point.site == "head" else len(self.projection(point))

    def norm_sites(self) -> tuple[str, ...]:
        """The sites that are the output of a norm."""
        if self.model.cfg.normalization_type is None:
            return ()
        return ("ln1", "ln2", "ln_final") if "mlp" in self.writers() else ("ln1", "ln_final")

    # Its modules.

    @cached_property
    def modules(self) -> list[nn.Module]:
        """Every module, once."""
        return modules_under(self.model)

    def module_names(self) -> dict[nn.Module, str]:
        """The modules that a pass calls, by their Hugging Face names where the model keeps those."""
        return {module: name for name, module in self.model.named_modules() if name}

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The modules that a forward pass calls, one for each layer."""
        return list(self.model.blocks)

    @property
    def unembedding(self) -> nn.Module:
        """The module that turns hidden states into logits over the vocabulary."""
        return self.model.unembed

    def product(self, point: Point) -> Product:
        """The product that reads a layer's "head" or "neuron" site."""
        self.tap(point)
        return self._product(self.blocks[point.layer or 0], point.site)

    # Its weights.

    def norm(self, point: Point) -> Norm:
        """The norm at one of the `norm_sites`, as it computes."""
        module = self._norm_module(point)
        if (norm := norm_of(module, self.d_model, self.device, self.dtype)) is None:
            raise InputError(
                f"The {point.site!r} of {self.name}, a {type(unwrapped(module)).__name__}, is neither a LayerNorm nor "
                "an RMSNorm, so its gain and bias cannot be read."
            )
        return norm

    def final_norm(self) -> Norm | None:
        """The norm after the last block, if there is one."""
        return self.norm(Point("ln_final")) if "ln_final" in self.norm_sites() else None

    def token_vectors(self, which: str, ids: Iterable[int]) -> Float[Tensor, "token width"]:
        """Rows of the "embedding" or the "unembedding", in float64 on the CPU."""
        return self._token_matrix(which).detach()[list(ids)].cpu().double()

    def unembedding_bias(self) -> Float[Tensor, " token"] | None:
        """What the unembedding adds to each logit, if anything."""
        return weight_of(self.unembedding, "bias")

    @property
    def logit_factor(self) -> float:
        """What the logits are multiplied by after the unembedding."""
        return 1.0

    @property
    def soft_cap(self) -> float:
        """The bound that the logits are squashed to, or 0."""
        return max(getattr(self.model.cfg, "output_logits_soft_cap", None) or 0.0, 0.0)

    def projection(self, point: Point) -> Float[Tensor, "unit d_model"]:
        """The matrix through which a layer's "head" or "neuron" site writes, with any constant factor on that."""
        matrix, row = self.product(point).weight().T, self._row(point.layer)
        factor = row.writers("attn").get(row.attn_proj, 1) if row and point.site == "head" else 1
        factor = row.writers("mlp").get(row.mlp_proj, 1) if row and point.site == "neuron" else factor
        return matrix if factor == 1 else matrix * factor

    def carried(self, point: Point, layer: int | None = None) -> float:
        """The factor with which a write or a residual stands in a later residual. It is 1, but in Gemma 4.

        Args:
            point: The embedding, what a module writes, or the residual after a block.
            layer: The block after which the later residual is taken. By default, the last.
        """
        first = (point.layer or 0) + (point.site == "resid")
        rows = map(self._row, range(first, self.n_layers if layer is None else layer + 1))
        return math.prod(row.stream_factor for row in rows if row)

    def projection_name(self, layer: int) -> str:
        """What the model calls the output matrix of a layer's MLP, taken with a row for each dimension."""
        return f"blocks.{layer}.mlp.W_out.T"

    def position_embeddings(self) -> Float[Tensor, "pos d_model"] | None:
        """The learnt embedding of each position from the first, if the model has them."""
        return self.model.W_pos.detach().cpu().float() if hasattr(self.model, "pos_embed") else None

    # What the kinds differ in.

    @cached_property
    def _hook_points(self) -> dict[str, nn.Module]:
        return self.model.hook_dict

    @abstractmethod
    def _product(self, block: Any, site: str) -> Product: ...

    def _lacks(self, point: Point) -> bool:
        """Whether this layer has no such site, as one without attention has no heads."""
        if (row := self._row(point.layer)) is None:
            return False
        return (
            not row.qkv
            if point.site in ("query", "key", "value")
            else point.site in ("head", "pattern") and not row.has_heads
        )

    def _row(self, layer: int | None) -> Family | None:
        return None

    def _hook_names(self, site: str) -> tuple[str, ...]:
        return HOOK_NAMES[site]

    def _norm_module(self, point: Point) -> nn.Module:
        return getattr(self.model if point.layer is None else self.blocks[point.layer], point.site)

    def _token_matrix(self, which: str) -> Tensor:
        return self.model.W_E if which == "embedding" else self.model.W_U.T


def unwrapped(module: Any) -> Any:
    """The module inside a Bridge's component, or the module itself."""
    return getattr(module, "original_component", module)


def norm_of(module: nn.Module, width: int, device: torch.device, dtype: torch.dtype) -> Norm | None:
    """The norm that a module is, if it is one. It is tried on one vector, which no hook sees."""
    inner, weight = unwrapped(module), weight_of(module)
    eps = next((eps for name in ("eps", "variance_epsilon") if (eps := getattr(inner, name, None)) is not None), 1e-5)
    like = torch.empty(0, device=device, dtype=dtype) if weight is None else weight
    with torch.no_grad():
        return identify_norm(lambda x: inner.forward(x.to(like)), weight, weight_of(module, "bias"), float(eps), width)


def weight_of(module: Any, name: str = "weight") -> Any:
    """A module's tensor without its graph, even if `device_map` has offloaded it. None if it has no such tensor."""
    with align_module_device(unwrapped(module)):
        weight = getattr(unwrapped(module), name, None)
        return None if weight is None else weight.detach()
