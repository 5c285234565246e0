"""The linear layers of a `HookedTransformer`, which multiplies by bare parameters between its hook points."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from mechfourier.core.errors import InputError
from mechfourier.models.backends.linear import LinearLayer, Product
from mechfourier.models.backends.torch_internals import around_call, replaced

Parameters = Callable[[], tuple[Tensor, Tensor | None]]
"""Gives a product's weights, as `[out, in]`, and its bias."""

_INPUT_NAMES = {
    "q": "attn.qkv",
    "k": "attn.qkv",
    "v": "attn.qkv",
    "o": "attn.o",
    "gate": "mlp.in",
    "in": "mlp.in",
    "out": "mlp.out",
}


def _names(blocks: str, attention: str, qkv: str | tuple[str, ...], o: str, *mlp: str) -> dict[str, str]:
    """Each role's module name, with {} for the layer. Roles that share a name are one fused layer."""
    readers = (qkv, qkv, qkv) if isinstance(qkv, str) else qkv
    paths = {role: f"{attention}.{name}" for role, name in zip("qkvo", (*readers, o), strict=True)}
    paths |= dict(zip(("gate", "in", "out")[-len(mlp) :], mlp, strict=True))
    return {role: f"{blocks}.{{}}.{path}" for role, path in paths.items()}


_QKV = ("q_proj", "k_proj", "v_proj")
_DENSE = ("mlp.dense_h_to_4h", "mlp.dense_4h_to_h")
_OWN_NAMES = _names("blocks", "attn", ("q", "k", "v"), "o", "mlp.gate", "mlp.in", "mlp.out")
_LLAMA = _names("model.layers", "self_attn", _QKV, "o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_LIKE_LLAMA = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Olmo", "Olmo2", "Olmo3")
_HUGGING_FACE_NAMES = {
    **{f"{family}ForCausalLM": _LLAMA for family in _LIKE_LLAMA},
    "BloomForCausalLM": _names("transformer.h", "self_attention", "query_key_value", "dense", *_DENSE),
    "GPT2LMHeadModel": _names("transformer.h", "attn", "c_attn", "c_proj", "mlp.c_fc", "mlp.c_proj"),
    "GPTJForCausalLM": _names("transformer.h", "attn", _QKV, "out_proj", "mlp.fc_in", "mlp.fc_out"),
    "GPTNeoForCausalLM": _names("transformer.h", "attn.attention", _QKV, "out_proj", "mlp.c_fc", "mlp.c_proj"),
    "GPTNeoXForCausalLM": _names("gpt_neox.layers", "attention", "query_key_value", "dense", *_DENSE),
    "OPTForCausalLM": _names("model.decoder.layers", "self_attn", _QKV, "out_proj", "fc1", "fc2"),
    "PhiForCausalLM": _names("model.layers", "self_attn", _QKV, "dense", "mlp.fc1", "mlp.fc2"),
    "Phi3ForCausalLM": _names(
        "model.layers", "self_attn", "qkv_proj", "o_proj", "mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj"
    ),
}
_OUTER_NAMES = {
    **dict.fromkeys(("GPT2LMHeadModel", "GPTJForCausalLM", "GPTNeoForCausalLM"), ("transformer.wte", "lm_head")),
    "BloomForCausalLM": ("transformer.word_embeddings", "lm_head"),
    "GPTNeoXForCausalLM": ("gpt_neox.embed_in", "embed_out"),
    "OPTForCausalLM": ("model.decoder.embed_tokens", "lm_head"),
}


class _Between(Product):
    """A product that is computed again from its input, to replace what the model made of it.

    Args:
        module: The hook point that is handed the result, or else the module that returns it.
        source: The hook point whose output is the input, or else the module that is called with the input.
        parameters: Gives the weights and the bias.
        keyword: The argument of `source` that is the input, if it is not the first.
    """

    def __init__(
        self, module: nn.Module, source: nn.Module, parameters: Parameters, keyword: str = "", *, unembeds: bool = False
    ) -> None:
        super().__init__(module, unembeds=unembeds)
        self._source, self._parameters, self._keyword = source, parameters, keyword

    def weight(self) -> Float[Tensor, "outputs inputs"]:
        return self._parameters()[0].detach()

    @contextmanager
    def _diverted(self) -> Iterator[None]:
        inputs: list[Tensor] = []
        usual = self.module.forward

        def forward(*args: Any, **kwargs: Any) -> Tensor:
            if self._source is self.module:
                return self._compute(args[0], *self._parameters(), lambda: usual(*args, **kwargs))
            output, (weight, bias) = usual(*args, **kwargs), self._parameters()
            x, flat = inputs.pop().flatten(2).to(weight.dtype), output.flatten(2)
            result = self._compute(x, weight, bias, lambda: flat)
            if result is not flat and hasattr(self.module, "hook_result"):
                _require_whole_heads(self.module.cfg)
            return result.reshape(output.shape)

        with self._noting(inputs), replaced(self.module, "forward", forward):
            yield

    def _noting(self, inputs: list[Tensor]) -> AbstractContextManager[None]:
        """Keep the latest input, as it is once every hook has had it."""
        usual = self._source.forward

        def note_output(call: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
            inputs[:] = [call(*args, **kwargs)]
            return inputs[0]

        def note_argument(*args: Any, **kwargs: Any) -> Tensor:
            inputs[:] = [kwargs[self._keyword] if self._keyword else args[0]]
            return usual(*args, **kwargs)

        if isinstance(self._source, HookPoint):
            return around_call(self._source, note_output)
        return replaced(self._source, "forward", note_argument)


def _require_whole_heads(config: Any) -> None:
    for option in ("use_attn_result", "use_split_qkv_input", "use_attn_in"):
        if getattr(config, option):
            raise InputError(
                f"With {option}, attention is computed head by head, and not by its linear layers. "
                f"Call model.set_{option}(False) first."
            )


def products_of(block: Any) -> dict[str, Product]:
    attention, mlp = block.attn, getattr(block, "mlp", None)

    def reader(role: str, keyword: str) -> Product:
        # Grouped attention keeps one copy of each shared head under a private name, and repeats it under the public.
        is_grouped = hasattr(attention, f"_W_{role}") and not attention.cfg.ungroup_grouped_query_attention
        prefix = "_" if is_grouped else ""

        def parameters() -> tuple[Tensor, Tensor]:
            weight, bias = getattr(attention, f"{prefix}W_{role}"), getattr(attention, f"{prefix}b_{role}")
            return weight.transpose(1, 2).flatten(0, 1), bias.flatten()

        return _Between(getattr(attention, f"hook_{role.lower()}"), attention, parameters, keyword)

    products = {"q": reader("Q", "query_input"), "k": reader("K", "key_input"), "v": reader("V", "value_input")}
    products["o"] = _Between(attention, attention.hook_z, lambda: (attention.W_O.flatten(0, 1).T, attention.b_O))
    if mlp is None or not hasattr(mlp, "W_out"):
        return products
    if hasattr(mlp, "W_gate"):
        products["gate"] = _Between(mlp.hook_pre, mlp, lambda: (mlp.W_gate.T, None))
        products["in"] = _Between(mlp.hook_pre_linear, mlp, lambda: (mlp.W_in.T, None))
    else:
        products["in"] = _Between(mlp.hook_pre, mlp, lambda: (mlp.W_in.T, mlp.b_in))
    products["out"] = _Between(mlp, mlp.hook_post, lambda: (mlp.W_out.T, mlp.b_out))
    return products


def parameter_inputs(model: Any) -> dict[str, Product]:
    """One product for each input, under TransformerLens's own names."""
    inputs = {
        f"blocks.{layer}.{_INPUT_NAMES[role]}": product
        for layer, block in enumerate(model.blocks)
        for role, product in products_of(block).items()
    }
    head = model.unembed
    return inputs | {"unembed": _Between(head, head, lambda: (head.W_U.T, head.b_U), unembeds=True)}


def hugging_face_name(model: Any, role: str, layer: int) -> str | None:
    """A linear layer's name in the Hugging Face model that it was copied from, if that is known."""
    names = _HUGGING_FACE_NAMES.get(model.cfg.original_architecture)
    return None if names is None else names[role].format(layer)


def outer_names(model: Any) -> tuple[str, str]:
    """The names of its embeddings and its head."""
    if (architecture := model.cfg.original_architecture) not in _HUGGING_FACE_NAMES:
        return "embed", "unembed"
    return _OUTER_NAMES.get(architecture, ("model.embed_tokens", "lm_head"))


def parameter_layers(model: Any) -> list[LinearLayer]:
    """The blocks' weight matrices, named and fused as in the Hugging Face model that they were copied from."""
    _require_whole_heads(model.cfg)
    architecture = model.cfg.original_architecture or ""
    is_from_hugging_face = architecture.endswith(("ForCausalLM", "Model", "Generation"))
    if model.cfg.num_experts or (is_from_hugging_face and architecture not in _HUGGING_FACE_NAMES):
        raise InputError(
            f"A HookedTransformer keeps no record of the linear layers of a {architecture or 'mixture of experts'}. "
            "Load the model with mf.load on TransformerLens 4."
        )
    names, layers = _HUGGING_FACE_NAMES.get(architecture, _OWN_NAMES), []
    for layer, block in enumerate(model.blocks):
        products = products_of(block)
        for name in dict.fromkeys(names[role] for role in products):
            roles = [role for role in products if names[role] == name]
            input_name = f"blocks.{layer}.{_INPUT_NAMES[roles[0]]}"
            layers.append(LinearLayer(name.format(layer), layer, tuple(products[r] for r in roles), (input_name,)))
    return layers
