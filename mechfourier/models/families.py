"""Where an architecture keeps its parts. A row is needed only where a model cannot be run to find that out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mechfourier.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Family:
    """Module paths of a Hugging Face architecture.

    Attributes:
        blocks: The list of blocks, from the base model.
        norms: In a block, the norm that goes with attention, then any that goes with the MLP.
        attention: In a block, the module that returns a tuple with the attention pattern in it.
        attn_proj: In a block, attention's output projection.
        mlp_proj: In a block, the MLP's output projection, or the whole of a mixture of experts.
        qkv: In a block, the projections to queries, keys and values, or the one that makes all three. Without them
            the sites "query", "key" and "value" cannot be read.
        qkv_by_head: That one projection gives each key and value after the queries that use it, as in GPT-NeoX.
        write_norms: In a block, norms or scales that act on attention's and the MLP's output before it is added.
        final_norm: From the base model, the norm after the last block.
        embedding_norm: From the base model, the norm before the first block.
        position_embeddings: From the base model, the learnt position embeddings.
        post_norm: The norms come after the residual additions, as in BERT.
        gain_offset: The norms multiply by one plus their weight, as in Gemma.
        positions_skip_padding: Position numbers start after the padding token's id, as in RoBERTa.
        packs: Position ids and a 4D mask alone decide what a token sees, so prompts can share a prefix.
        pattern_index: Where the pattern stands in the tuple that `attention` returns.
        experts: The MLP is a mixture of experts, and so has no one set of neurons.
        encoder_only: The model is an encoder-decoder, of which the encoder is loaded. The paths start from that.
        has_heads: Off where a convolution or a recurrence stands in for attention.
        writes: For "attn" and "mlp", each module whose output is added, with its factor. It replaces `write_norms`.
        stream_factor: What a block multiplies the residual stream by once those are added, as in Gemma 4.
        resumes: A block hands the later ones nothing but its output, so a pass can start at any layer.
        fuses: Fused kernels give the same output. They are never used for a registered family.
        layers: A row for each layer, where they differ.
    """

    blocks: str
    norms: tuple[str, ...]
    attention: str
    attn_proj: str
    mlp_proj: str
    qkv: tuple[str, ...] = ()
    qkv_by_head: bool = False
    write_norms: tuple[str, str] | None = None
    final_norm: str | None = None
    embedding_norm: str | None = None
    position_embeddings: str | None = None
    post_norm: bool = False
    gain_offset: bool = False
    positions_skip_padding: bool = False
    packs: bool = False
    pattern_index: int = 1
    experts: bool = False
    encoder_only: bool = False
    has_heads: bool = True
    writes: Mapping[str, Mapping[str, float]] | None = None
    stream_factor: float = 1.0
    resumes: bool = True
    fuses: bool = True
    layers: tuple["Family", ...] = ()

    def at(self, layer: int | None) -> "Family":
        """The row of one layer.

        Args:
            layer: Its number, or None for a part outside the blocks.
        """
        return self.layers[layer] if self.layers and layer is not None else self

    def writers(self, site: str) -> Mapping[str, float]:
        """The modules whose outputs add up to a site, with their factors.

        Args:
            site: "attn" or "mlp".
        """
        attn, mlp = self.write_norms or (self.attn_proj, self.mlp_proj)
        return self.writes[site] if self.writes else {attn if site == "attn" else mlp: 1.0}


def _under(attention: str, names: str = "q_proj k_proj v_proj") -> tuple[str, ...]:
    return tuple(f"{attention}.{name}" for name in names.split())


_LLAMA = Family(
    blocks="layers",
    norms=("input_layernorm", "post_attention_layernorm"),
    attention="self_attn",
    attn_proj="self_attn.o_proj",
    mlp_proj="mlp.down_proj",
    qkv=_under("self_attn"),
    final_norm="norm",
    packs=True,
)
_GEMMA2 = replace(
    _LLAMA,
    norms=("input_layernorm", "pre_feedforward_layernorm"),
    write_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    gain_offset=True,
)
_OLMO2_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
_MIXTURE = replace(_LLAMA, mlp_proj="mlp", experts=True)
_BERT = Family(
    blocks="encoder.layer",
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
    attention="attention.self",
    attn_proj="attention.output.dense",
    mlp_proj="output.dense",
    qkv=_under("attention.self", "query key value"),
    embedding_norm="embeddings.LayerNorm",
    position_embeddings="embeddings.position_embeddings",
    post_norm=True,
)
_ROBERTA = replace(_BERT, positions_skip_padding=True)


def _wav2vec2(config: Any) -> Family:
    family = Family(
        blocks="encoder.layers",
        norms=("layer_norm", "final_layer_norm"),
        attention="attention",
        attn_proj="attention.out_proj",
        mlp_proj="feed_forward.output_dense",
        qkv=_under("attention"),
    )
    if config.do_stable_layer_norm:
        return replace(family, final_norm="encoder.layer_norm")
    return replace(family, embedding_norm="encoder.layer_norm", post_norm=True)


def _opt(config: Any) -> Family:
    has_final_norm = config.do_layer_norm_before and not config._remove_final_layer_norm
    return Family(
        blocks="decoder.layers",
        norms=("self_attn_layer_norm", "final_layer_norm"),
        attention="self_attn",
        attn_proj="self_attn.out_proj",
        mlp_proj="fc2",
        qkv=_under("self_attn"),
        final_norm="decoder.final_layer_norm" if has_final_norm else None,
        position_embeddings="decoder.embed_positions",
        post_norm=not config.do_layer_norm_before,
        packs=True,
    )


# Those that people load as a Bridge themselves, and those whose config has to be read in a way of its own.
_BUILT_IN: dict[str, Family | Callable[[Any], Family]] = {
    "gpt2": Family(
        blocks="h",
        norms=("ln_1", "ln_2"),
        attention="attn",
        attn_proj="attn.c_proj",
        mlp_proj="mlp.c_proj",
        qkv=("attn.c_attn",),
        final_norm="ln_f",
        position_embeddings="wpe",
        packs=True,
    ),
    "gptj": Family(
        blocks="h",
        norms=("ln_1",),
        attention="attn",
        attn_proj="attn.out_proj",
        mlp_proj="mlp.fc_out",
        qkv=_under("attn"),
        final_norm="ln_f",
        packs=True,
    ),
    "gpt_neox": replace(
        _LLAMA,
        attention="attention",
        attn_proj="attention.dense",
        mlp_proj="mlp.dense_4h_to_h",
        qkv=("attention.query_key_value",),
        qkv_by_head=True,
        final_norm="final_layer_norm",
    ),
    "phi": replace(
        _LLAMA,
        norms=("input_layernorm",),
        attn_proj="self_attn.dense",
        mlp_proj="mlp.fc2",
        final_norm="final_layernorm",
    ),
    "phi3": replace(_LLAMA, qkv=("self_attn.qkv_proj",)),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": replace(_LLAMA, gain_offset=True),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
    "opt": _opt,
    "olmo2": replace(_LLAMA, norms=_OLMO2_NORMS, write_norms=_OLMO2_NORMS),
    "mixtral": _MIXTURE,
    "qwen3_moe": _MIXTURE,
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "esm": replace(
        _ROBERTA,
        norms=("attention.LayerNorm", "LayerNorm"),
        final_norm="encoder.emb_layer_norm_after",
        embedding_norm=None,
        position_embeddings=None,
        post_norm=False,
    ),
    "t5": Family(
        blocks="block",
        norms=("layer.0.layer_norm", "layer.1.layer_norm"),
        attention="layer.0.SelfAttention",
        attn_proj="layer.0.SelfAttention.o",
        mlp_proj="layer.1.DenseReluDense.wo",
        qkv=_under("layer.0.SelfAttention", "q k v"),
        final_norm="final_layer_norm",
        pattern_index=2,
        encoder_only=True,
    ),
    "vit": Family(
        blocks="layers",
        norms=("layernorm_before", "layernorm_after"),
        attention="attention",
        attn_proj="attention.o_proj",
        mlp_proj="mlp.fc2",
        qkv=_under("attention"),
        final_norm="layernorm",
        position_embeddings="embeddings.position_embeddings",
    ),
    "wav2vec2": _wav2vec2,
    "whisper": Family(
        blocks="layers",
        norms=("self_attn_layer_norm", "final_layer_norm"),
        attention="self_attn",
        attn_proj="self_attn.out_proj",
        mlp_proj="fc2",
        qkv=_under("self_attn"),
        final_norm="layer_norm",
        position_embeddings="embed_positions",
        encoder_only=True,
    ),
}
_REGISTERED: dict[str, Family] = {}


def register_family(model_type: str, family: Family) -> None:
    """Teach mechfourier an architecture whose parts `mf.load` cannot find by itself.

    Register it before `mf.load`, which checks on a trial input that the modules do what `family` says, and hooks them.

    Args:
        model_type: The architecture's name, as its Hugging Face `config.model_type` gives it.
        family: An `mf.Family` that says where the architecture keeps its parts.
    """
    if not isinstance(family, Family) or isinstance(family.norms, str) or len(family.norms) not in (1, 2):
        raise InputError("register_family takes an mf.Family whose norms= is a tuple of one or two module paths.")
    _REGISTERED[model_type] = family


def is_registered(config: Any) -> bool:
    return config.model_type in _REGISTERED


def family_of(config: Any) -> Family | None:
    row = _REGISTERED.get(config.model_type) or _BUILT_IN.get(config.model_type)
    return row(config) if callable(row) else row


def is_encoder_only(config: Any) -> bool:
    family = family_of(config)
    return family is not None and family.encoder_only


class UnknownFamilyError(InputError):
    """Neither a row nor a trial run says where a model keeps its parts."""


def unknown_family(config: Any, more: str = ". Given its name, mf.load may find that out") -> UnknownFamilyError:
    return UnknownFamilyError(
        f"mechfourier does not know where a {config.model_type!r} model keeps its norms and blocks{more}. "
        f"You can describe it with mf.register_family({config.model_type!r}, mf.Family(...)), then load it again."
    )


def context_length(config: Any, family: Family | None = None) -> int:
    """The most tokens that a model takes."""
    family, length = family or family_of(config), getattr(config, "max_position_embeddings", None) or 2048
    return length - config.pad_token_id - 1 if family and family.positions_skip_padding else length


def windows_of(config: Any) -> list[int | None]:
    """For each layer of a decoder: how many tokens one can see, itself included, or None if it sees all before it."""
    if kinds := getattr(config, "attention_layers", None):  # GPT-Neo's names.
        return [config.window_size if kind == "local" else None for kind in kinds]
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [getattr(config, "sliding_window", None) or None if kind == "sliding_attention" else None for kind in kinds]


def turns_by_length(config: Any) -> bool:
    """Whether its rotary scheme chooses its frequencies from the longest position in the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    schemes = [rope, *(scheme for scheme in rope.values() if isinstance(scheme, dict))]  # Gemma 3 has one a layer type.
    return any(scheme.get("rope_type") in ("dynamic", "longrope") for scheme in schemes)


def shares_prefixes(config: Any, length: int, family: Family | None = None) -> bool:
    """Whether packing sequences of up to this length as a prefix tree is known to be exact."""
    family = family or family_of(config)
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None) or length + 1
    return bool(family and family.packs) and window > length and not turns_by_length(config)
