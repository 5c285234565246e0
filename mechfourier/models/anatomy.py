"""One view of a Bridge, a HookedTransformer or a HookedModel: its sites, its head and its weights."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from mechfourier.core.edit import Indices, Point, as_indices, check_below
from mechfourier.core.errors import InputError
from mechfourier.models.families import Family, context_length, family_of, unknown_family
from mechfourier.models.hooked import HookedModel, find_module

NORM_SITES = ("ln1", "ln2", "ln_final", "embed_ln")
OUTSIDE_BLOCKS = ("ln_final", "embed_ln")

_HOOK_NAMES = {
    "resid_pre": ("hook_resid_pre",),
    "attn": ("hook_attn_out",),
    "mlp": ("hook_mlp_out",),
    "resid": ("hook_resid_post",),
    "heads": ("attn.o.hook_in", "attn.hook_z"),
    "neurons": ("mlp.out.hook_in", "mlp.hook_post"),
    "pattern": ("attn.hook_pattern",),
    **{site: (f"{site}.hook_out",) for site in NORM_SITES},
}
_HEADS = {
    "CausalLM": "causal",
    "LMHeadModel": "causal",
    "MaskedLM": "masked",
    "SequenceClassification": "classifier",
    "ImageClassification": "classifier",
    "CTC": "ctc",
}
_MODALITIES = {"input_ids": "text", "pixel_values": "image", "input_values": "audio"}


def head_of(model: Any) -> str:
    """What a Hugging Face model predicts: "causal", "masked", "classifier", "ctc" or "none"."""
    names = [kind.__name__ for kind in type(model).__mro__]
    return next((head for name in names for suffix, head in _HEADS.items() if name.endswith(suffix)), "none")


def weight_of(module: Any, name: str = "weight") -> Tensor | None:
    """A module's tensor without its graph, even if `device_map` has offloaded it."""
    module = getattr(module, "original_component", module)
    with align_module_device(module):
        weight = getattr(module, name, None)
        return None if weight is None else weight.detach()


class Anatomy:
    """The named parts of a model. It is cheap to build, and describes the model as it was then.

    Attributes:
        plain: The Hugging Face model inside, or None for a `HookedTransformer`.
        head: "causal", "masked", "classifier", "ctc" or "none".
        modality: "text", "image" or "audio".
    """

    def __init__(self, model: Any) -> None:
        if not (hasattr(model, "hook_dict") and hasattr(model, "blocks")):
            raise InputError(f"Expected a TransformerLens model, but got {type(model).__name__}. Use mf.load(...).")
        self.model: Any = model
        self.plain: Any = getattr(model, "original_model", None)
        if self.plain is None and not hasattr(model, "input_to_embed"):
            raise InputError(f"{type(model).__name__} is not supported. Load the same model with mf.load(...).")
        if hasattr(self.plain, "merge_and_unload"):
            raise InputError("This Bridge wraps an unmerged adapter, so its logits are wrong. Use mf.load(adapter=).")
        self.n_layers: int = len(self.model.blocks)
        self.d_model: int = self.model.cfg.d_model
        self.family: Family | None = None if self.plain is None else family_of(self.plain.config)
        self.head = "causal" if self.plain is None else head_of(self.plain)
        self.modality = "text" if self.plain is None else _MODALITIES.get(self.plain.main_input_name, "unknown")
        self.post_norm = bool(self.family and self.family.post_norm)
        weights = [weight for weight in self.model.parameters() if weight.is_floating_point()]
        self.dtype = weights[0].dtype
        self.device = next((weight.device for weight in weights if not weight.is_meta), torch.device("cpu"))

    @property
    def name(self) -> str:
        return str(self.model.cfg.model_name)

    @property
    def tokenizer(self) -> Any:
        if self.model.tokenizer is None:
            raise InputError(f"{self.name} has no tokenizer, so it cannot read text.")
        return self.model.tokenizer

    @property
    def context(self) -> int:
        return self.model.cfg.n_ctx if self.plain is None else context_length(self.plain.config)

    @cached_property
    def modules(self) -> list[nn.Module]:
        """Every module, once. A Bridge does not list all of the model inside it."""
        return list({id(m): m for root in (self.model, self.plain) if root for m in root.modules()}.values())

    @cached_property
    def blocks(self) -> list[Any]:
        """The modules that a forward pass calls, one for each layer."""
        if isinstance(self.model, HookedModel):
            return list(self._find(self.known_family().blocks))
        return list(self.model.blocks)

    @cached_property
    def unfused_gelus(self) -> list[tuple[nn.Module, str]]:
        """Where GELU's tanh form is spelled out in eight operations, as (module, the attribute that is called)."""
        if self.plain is not None:
            return [(module, "forward") for module in self.modules if type(module) is NewGELUActivation]
        functions = [(module, vars(module).get("act_fn")) for module in self.modules]
        return [(module, "act_fn") for module, function in functions if getattr(function, "__name__", "") == "gelu_new"]

    @property
    def folded(self) -> bool:
        if self.plain is None:
            return str(self.model.cfg.normalization_type).endswith("Pre")
        return bool(vars(self.model).get("_weights_processed"))

    def require_unfolded(self, purpose: str) -> None:
        if self.folded:
            raise InputError(
                f"{purpose} needs the norms' own gains and biases, but this model's are folded into its other weights. "
                "Load it with mf.load(...), with from_pretrained_no_processing, or without compatibility mode."
            )

    def require_head(self, purpose: str, *heads: str) -> None:
        if self.head not in heads:
            has = "no head" if self.head == "none" else f"a {self.head} head"
            raise InputError(f"{purpose} needs a {' or '.join(heads)} head, but {self.name} has {has}.")

    def known_family(self) -> Family:
        if self.family is None:
            raise unknown_family(self.plain.config)
        return self.family

    def layers(self, layers: Indices | None = None) -> tuple[int, ...]:
        chosen = tuple(range(self.n_layers)) if layers is None else as_indices("layers", layers)
        if not chosen:
            raise InputError("layers= is empty. Leave it out to choose every layer.")
        check_below("layers", chosen, self.n_layers)
        return chosen

    def points(self, sites: Iterable[str], layers: Indices | None = None) -> tuple[Point, ...]:
        chosen = self.layers(layers)
        return tuple(Point(site, layer) for site in sites for layer in ([None] if site in OUTSIDE_BLOCKS else chosen))

    def depth(self, point: Point) -> int:
        """A point's layer: -1 before the blocks, and one more than the last after them."""
        return {"embed_ln": -1, "ln_final": self.n_layers}[point.site] if point.layer is None else point.layer

    def hook_name(self, point: Point) -> str | None:
        """The TransformerLens name of a point. A HookedTransformer has none for a norm's output."""
        names = _HOOK_NAMES[point.site]
        if point.site == "attn" and self.post_norm:
            names = ("attn.o.hook_out",)  # Here hook_attn_out comes after the addition and the norm.
        if point.site == "ln_final" and self.modality == "audio":
            names += ("embed_ln.hook_out",)  # The Bridge calls Wav2Vec2's outer norm this, wherever it stands.
        prefix = "" if point.layer is None else f"blocks.{point.layer}."
        return next((prefix + name for name in names if prefix + name in self._hook_points), None)

    def tap(self, point: Point) -> Any:
        """The module whose output is the activation at a point."""
        if point.site in NORM_SITES and self.plain is None:
            return self.norm(point)
        if (name := self.hook_name(point)) is None:
            raise InputError(f"{self.name} has no {point.site!r} site in layer {point.layer}.")
        return self._hook_points[name]

    def norm_sites(self) -> tuple[str, ...]:
        if self.plain is None:
            sites = ("ln1",) if self.model.cfg.attn_only else ("ln1", "ln2")
            return (*sites, "ln_final") if self.model.cfg.normalization_type else ()
        family = self.known_family()
        outer = [site for site, path in (("ln_final", family.final_norm), ("embed_ln", family.embedding_norm)) if path]
        return (*("ln1", "ln2")[: len(family.norms)], *outer)

    def norm(self, point: Point) -> Any:
        if isinstance(self.model, HookedModel):
            family = self.known_family()
            if point.layer is None:
                return self._find(family.final_norm if point.site == "ln_final" else family.embedding_norm)
            return find_module(self.blocks[point.layer], family.norms[point.site == "ln2"])
        if point.layer is not None:
            return getattr(self.blocks[point.layer], point.site)
        return getattr(self.model, "embed_ln" if self.modality == "audio" else point.site)

    def norm_weights(self, point: Point) -> tuple[Float[Tensor, " d_model"], Float[Tensor, " d_model"]]:
        """What a norm multiplies by and adds, in float64 on the CPU."""
        norm = self.norm(point)
        gain, bias = (weight_of(norm, name) for name in (("w", "b") if self.plain is None else ("weight", "bias")))
        offset = getattr(norm, "uses_weight_offset", bool(self.family and self.family.gain_offset))
        ones = torch.ones(self.d_model, dtype=torch.float64)
        return (
            ones if gain is None else gain.cpu().double() + offset,
            0 * ones if bias is None else bias.cpu().double(),
        )

    @property
    def unembedding(self) -> Any:
        """The module that turns hidden states into logits over the vocabulary."""
        return self.plain.get_output_embeddings() if isinstance(self.model, HookedModel) else self.model.unembed

    def token_vectors(self, which: str, ids: Iterable[int]) -> Float[Tensor, "token width"]:
        """Rows of the "embedding" or the "unembedding", in float64 on the CPU."""
        if self.plain is None:
            matrix = self.model.W_E if which == "embedding" else self.model.W_U.T
        elif which == "embedding":
            matrix = weight_of(self.plain.get_input_embeddings())
        else:
            matrix = weight_of(self.unembedding)
        return matrix.detach()[list(ids)].cpu().double()

    def projection(self, point: Point) -> Float[Tensor, "unit d_model"]:
        """The matrix through which a layer's "heads" or "neurons" write."""
        block, heads = self.blocks[point.layer or 0], point.site == "heads"
        if self.plain is None:
            return (block.attn.W_O.flatten(0, 1) if heads else block.mlp.W_out).detach()
        if isinstance(self.model, HookedModel):
            module = find_module(block, self.known_family().attn_proj if heads else self.known_family().mlp_proj)
        else:
            module = (block.attn.o if heads else block.mlp.out).original_component
        matrix: Any = weight_of(module)
        return matrix if isinstance(module, Conv1D) else matrix.T

    def position_embeddings(self) -> Float[Tensor, "pos d_model"] | None:
        """The learnt embedding of each position from the first, if the model has them."""
        if self.plain is None:
            return self.model.W_pos.detach().cpu().float() if hasattr(self.model, "pos_embed") else None
        if not (path := self.known_family().position_embeddings):
            return None
        found = self._find(path)
        table: Any = found.detach()[0] if isinstance(found, Tensor) else weight_of(found)
        return (table[-self.context :] if self.modality == "text" else table).cpu().float()

    def linear_inputs(self) -> dict[str, tuple[nn.Module, bool]]:
        """For each linear layer, a module and whether its input (or else its output) is what that layer reads."""
        if self.plain is None:
            readers = {"ln1": "attn.qkv", "heads": "attn.o", "ln2": "mlp.in", "neurons": "mlp.out"}
            found = {f"blocks.{p.layer}.{readers[p.site]}": (self.tap(p), False) for p in self.points(readers)}
            return found | {"unembed": (self.model.unembed, True)}
        return {
            name.replace("._original_component", ""): (module, True)
            for name, module in self.plain.named_modules()
            if isinstance(module, nn.Linear | Conv1D)
        }

    @cached_property
    def _hook_points(self) -> dict[str, Any]:
        return self.model.hook_dict

    def _find(self, path: Any) -> Any:
        return find_module(self.plain.base_model, path)
