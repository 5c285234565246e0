"""TransformerLens hook points on a Hugging Face model that TransformerLens cannot load itself."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mechfourier.core.errors import InputError
from mechfourier.models.families import Family, context_length, is_encoder_only
from mechfourier.models.reference import main_output

_ALIASES = {
    "hook_in": "hook_resid_pre",
    "hook_out": "hook_resid_post",
    "attn.hook_out": "hook_attn_out",
    "attn.o.hook_in": "attn.hook_z",
    "mlp.hook_out": "hook_mlp_out",
    "mlp.out.hook_in": "mlp.hook_post",
}


class HookedModel(HookedRootModule):
    """A Hugging Face model, as `original_model`, with the hook names of a `TransformerBridge`.

    Calling it returns the logits, or the last hidden state where there is no head.
    """

    def __init__(self, model: Any, family: Family, tokenizer: Any) -> None:
        super().__init__()
        config, base = model.config, model.base_model
        use_eager_attention(model)
        self.original_model, self.family, self.tokenizer = model, family, tokenizer
        blocks: Any = find_module(base, family.blocks)
        self.cfg = SimpleNamespace(
            model_name=config.name_or_path,
            n_layers=len(blocks),
            n_heads=config.num_attention_heads,
            d_model=config.hidden_size,
            n_ctx=context_length(config, family),
            d_vocab=getattr(config, "vocab_size", 0),
            default_prepend_bos=False,
        )
        self.blocks = nn.ModuleList(nn.Module() for _ in blocks)
        self._rows = 1  # How many sequences the running block was given.
        if model.main_input_name == "input_ids":
            self._after(model.get_input_embeddings(), "hook_embed")
            if (unembedding := model.get_output_embeddings()) is not None:
                self._after(unembedding, "unembed.hook_out")
        for name, path in (("embed_ln", family.embedding_norm), ("ln_final", family.final_norm)):
            if path:
                self._after(find_module(base, path), f"{name}.hook_out")
        for layer, block in enumerate(blocks):
            self._wire_block(block, family.at(layer), f"blocks.{layer}.")
        self.setup()
        for layer in range(len(blocks)):
            for alias, name in _ALIASES.items():
                if f"blocks.{layer}.{name}" in self.mod_dict:
                    self.mod_dict[f"blocks.{layer}.{alias}"] = self.mod_dict[f"blocks.{layer}.{name}"]

    def forward(self, input: Any = None, *, return_type: str | None = "logits", **inputs: Any) -> Tensor | None:
        if return_type not in ("logits", None):
            raise InputError(f"This model returns logits, not {return_type!r}. Use mf.evaluate for a loss.")
        if isinstance(input, str | list):
            inputs = self._encoded([input] if isinstance(input, str) else input) | inputs
        elif input is not None:
            inputs[self.original_model.main_input_name] = input
        mask = inputs.get("attention_mask")
        if self.original_model.can_generate() and mask is not None and mask.ndim == 2 and not mask[:, 0].all():
            inputs.setdefault("position_ids", (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs["input_ids"].shape[1] :])
        output = self.original_model(**inputs)
        return None if return_type is None else main_output(output)

    def _encoded(self, texts: list[str]) -> dict[str, Tensor]:
        is_decoder = self.tokenizer.cls_token is None and not is_encoder_only(self.original_model.config)
        if is_decoder and self.cfg.default_prepend_bos:
            texts = [self.tokenizer.bos_token + text for text in texts]
        encoded = self.tokenizer(texts, add_special_tokens=not is_decoder, padding=True, return_tensors="pt")
        return dict(encoded.to(self.original_model.device))

    def _wire_block(self, block: nn.Module, family: Family, prefix: str) -> None:
        attn_proj, mlp_proj = find_module(block, family.attn_proj), find_module(block, family.mlp_proj)
        self._before(block, prefix + "hook_resid_pre")
        self._after(attn_proj, prefix + "attn.o.hook_out")
        if family.has_heads:
            self._before(attn_proj, prefix + "attn.hook_z", lambda z: z.unflatten(-1, (self.cfg.n_heads, -1)))
            self._wire_pattern(find_module(block, family.attention), family.pattern_index, prefix)
        if family.qkv:
            width = attn_proj.nx if isinstance(attn_proj, Conv1D) else attn_proj.in_features
            self._wire_qkv(block, family, prefix, width // self.cfg.n_heads)
        if not family.experts:
            self._before(mlp_proj, prefix + "mlp.hook_post")
            self._after(mlp_proj, prefix + "mlp.out.hook_out")
        for name, path in zip(("ln1", "ln2"), family.norms, strict=False):
            if not isinstance(norm := find_module(block, path), nn.Identity):  # ModernBERT's first block has no ln1.
                self._after(norm, f"{prefix}{name}.hook_out")
        for site in ("attn", "mlp"):
            self._wire_write(block, family.writers(site), f"{prefix}hook_{site}_out")
        self._after(block, prefix + "hook_resid_post")

    def _wire_pattern(self, attention: nn.Module, index: int, prefix: str) -> None:
        point = self._new_point(prefix + "attn.hook_pattern")

        def show(_module: nn.Module, _args: Any, output: Any) -> None:
            if isinstance(output, tuple) and output[index] is not None:
                _show(point, output[index])

        attention.register_forward_hook(show)

    def _wire_qkv(self, block: nn.Module, family: Family, prefix: str, d_head: int) -> None:
        points = [self._new_point(f"{prefix}attn.hook_{name}") for name in "qkv"]

        def show(index: int, _module: nn.Module, _args: Any, output: Tensor) -> None:
            if len(family.qkv) > 1:
                _show(points[index], output.unflatten(-1, (-1, d_head)))
                return
            parts = split_heads(output, self.cfg.n_heads, d_head, by_head=family.qkv_by_head)
            for point, part in zip(points, parts, strict=True):
                _show(point, part)

        for index, path in enumerate(family.qkv):
            find_module(block, path).register_forward_hook(partial(show, index))

    def _wire_write(self, block: nn.Module, writers: Mapping[str, float], name: str) -> None:
        """One point for all that these modules add. What a hook changes there is put into the last one's output."""
        point, added = self._new_point(name), dict[str, Tensor]()

        def write(path: str, x: Tensor) -> Tensor:
            if list(writers.values()) == [1]:
                return point(x).clone()  # Falcon goes on to add to it in place.
            added[path] = x * writers[path]
            if path != list(writers)[-1]:
                return x
            total = reduce(Tensor.add, map(added.pop, writers))
            return x + (point(total.clone()) - total) / writers[path]

        for path in writers:
            self._edit_output(find_module(block, path), partial(write, path))

    def _after(self, module: nn.Module, name: str) -> None:
        self._edit_output(module, self._new_point(name))

    def _edit_output(self, module: nn.Module, edit: Callable[[Tensor], Tensor]) -> None:
        def hook(_module: nn.Module, _args: Any, output: Any) -> Any:
            x = output if isinstance(output, Tensor) else output[0]
            x = edit(self._by_sequence(x)).reshape(x.shape)
            return x if isinstance(output, Tensor) else (x, *output[1:])

        module.register_forward_hook(hook)

    def _before(self, module: nn.Module, name: str, view: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        point = self._new_point(name)

        def hook(_module: nn.Module, args: Any, kwargs: Any) -> Any:
            x = args[0] if args else kwargs["hidden_states"]
            self._rows = len(shown := self._by_sequence(x))
            x = point(view(shown)).reshape(x.shape)
            return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})

        module.register_forward_pre_hook(hook, with_kwargs=True)

    def _by_sequence(self, x: Tensor) -> Tensor:
        """An activation as [batch, pos, ...]. OPT's MLP runs on all the tokens in one row."""
        return x.unflatten(0, (self._rows, -1)) if x.ndim == 2 else x

    def _new_point(self, name: str) -> HookPoint:
        *path, last = name.split(".")
        parent: nn.Module = self
        for step in path:
            if step not in dict(parent.named_children()):
                parent.add_module(step, nn.Module())
            parent = parent.get_submodule(step)
        parent.add_module(last, point := HookPoint())
        return point


def use_eager_attention(model: PreTrainedModel) -> None:
    """No other kind returns the pattern, or computes every soft cap. `set_attn_implementation` passes Falcon over."""
    for part in model.modules():
        if type(part).__name__ == "FalconAttention" and part.config._attn_implementation != "eager":
            part.register_forward_pre_hook(_count_alibi_once, with_kwargs=True)
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            part.config._attn_implementation = "eager"


def _count_alibi_once(_module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Falcon puts ALiBi into each head's mask, and its eager attention would add it a second time."""
    is_in_mask = kwargs.get("alibi") is not None and kwargs["attention_mask"].shape[1] > 1
    return args, kwargs | {"alibi": 0 * kwargs["alibi"]} if is_in_mask else kwargs


def split_heads(fused: Tensor, n_heads: int, d_head: int, *, by_head: bool) -> list[Tensor]:
    """The queries, keys and values in the output of one projection, each as [..., head, d_head]."""
    n_keys = (fused.shape[-1] // d_head - n_heads) // 2
    groups = n_keys if by_head else 1
    parts = fused.unflatten(-1, (groups, -1, d_head)).split([n_heads // groups, *[n_keys // groups] * 2], dim=-2)
    return [part.flatten(-3, -2) for part in parts]


def _show(point: HookPoint, value: Tensor) -> None:
    if point(value) is not value:
        raise InputError(f"{point.name} is read-only on this model: attention does not use what a hook returns.")


def find_module(parent: nn.Module, path: str) -> Any:
    found = parent
    for step in path.split("."):
        if not hasattr(found, step):
            children = ", ".join(name for name, _ in found.named_children())
            raise InputError(f"in the path {path!r}, {type(found).__name__} has no {step!r}, only {children}")
        found = getattr(found, step)
    return found
