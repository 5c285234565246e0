"""Tiny random-weight models of every family, their tokenizers, and models with something planted in them."""

import math
import re
import string
from functools import cache
from importlib import metadata

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import mechfourier as mf

ON_VERSION_3 = metadata.version("transformer-lens").startswith("3.")
DECODERS = ["gpt2", "gptj", "gpt_neox", "phi", "llama", "qwen2", "qwen3", "gemma", "gemma2"]
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_GEMMA4 = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 1024, "global_head_dim": 32}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"], "final_logit_softcapping": 3.0}
_MULTIPLIERS = {"residual_multiplier": 0.22, "embedding_multiplier": 12.0, "logits_scaling": 0.4}
INFERRED = {
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "num_key_value_heads": 2}),
    "olmo3": ("olmo3", {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "sliding_window": 24}),
    "granite": ("granite", _MULTIPLIERS | {"attention_multiplier": 0.3}),
    "cohere": ("cohere", {"logit_scale": 0.7, "use_qk_norm": True}),
    "gemma4": ("gemma4_text", _GEMMA4 | {"num_kv_shared_layers": 1}),
    "gemma4 mixture": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt_oss": ("gpt_oss", {}),
    "bloom": ("bloom", {}),
    "falcon 7b": ("falcon", {}),
    "falcon 40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon 11b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1}),
    "falcon rw": ("falcon", {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 8}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False}),
}
"""Decoders that have no row, each with what sets it apart: its `model_type`, and its settings."""
_GROUPED = ["llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "mistral", "granite", "mixtral", "gpt_oss"]
_GROUPED += ["gemma4_text", "qwen3_5_text", "qwen3_next", "lfm2"]
ENCODERS = ["bert", "roberta", "distilbert", "esm"]
NUMBERS = 41
WIDTH = 64
_WORDS = sorted(
    set(re.findall("[A-Za-z]+", " ".join(mf.sample_texts()[:12] + list(mf.addition(operands=range(5)).templates))))
)
WEEKDAYS = [" Monday", " Tuesday", " Wednesday", " Thursday", " Friday", " Saturday", " Sunday"]


def decoder_tokenizer(numbers=NUMBERS, spaced=20, bos=False):
    """Like GPT-2's: the first `numbers` numbers are single tokens, and the first `spaced` with a leading space too."""
    pieces = ["<end>", *string.printable, *map(str, range(numbers)), *(f" {n}" for n in range(spaced)), *WEEKDAYS]
    pieces = dict.fromkeys(pieces + [lead + word for word in _WORDS for lead in ("", " ")])
    core = Tokenizer(
        models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="<end>", continuing_subword_prefix="")
    )
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?[A-Za-z]+| ?\d+|.|\n"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(["<end>"])
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<end> $A", special_tokens=[("<end>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<end>", eos_token="<end>")


def encoder_tokenizer():
    special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
    letters = string.ascii_lowercase + string.digits
    pieces = [*special, *letters, *string.punctuation, *(f"##{c}" for c in letters), *map(str, range(NUMBERS))]
    pieces = dict.fromkeys(pieces + [word.lower() for word in _WORDS])
    core = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    core.post_processor, core.decoder = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0)), decoders.WordPiece()
    names = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token", "mask_token"), special, strict=True))
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=inputs, **names)


def randomise(model, seed=0):
    """Real-looking weights. Gains of 1 and biases of 0 would hide a whole class of mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(weight + 0.15 * noise if weight.ndim == 1 else 0.08 * noise)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.3, 0.9, generator=generator)
    return model.eval()


def plain(family, head=None, tokenizer=None, seed=0, **changes):
    """A Hugging Face model of three layers, and its tokenizer."""
    if family == "t5":
        return t5(**changes)
    is_encoder = family in (*ENCODERS, "xlm-roberta", "modernbert")
    tokenizer = tokenizer or (encoder_tokenizer() if is_encoder else decoder_tokenizer())
    settings = {"vocab_size": len(tokenizer), "hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 4}
    settings |= {"intermediate_size": 96, "max_position_embeddings": 130, "bos_token_id": 0, "eos_token_id": 0}
    settings |= {"pad_token_id": 1} if is_encoder else {"pad_token_id": None}
    if family in _GROUPED:
        settings |= {"num_key_value_heads": 2, "head_dim": 16}
    settings |= {
        "gptj": {"rotary_dim": 8},
        "gemma2": {"final_logit_softcapping": 3.0},
        "distilbert": {"hidden_dim": 96},
        "opt": {"ffn_dim": 96},
        "mixtral": {"num_local_experts": 4},
        "qwen3_moe": {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
        "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
        "gemma4_text": {"global_head_dim": 16, "hidden_size_per_layer_input": 0},
        "modernbert": {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 16},
        "esm": {"position_embedding_type": "rotary", "mask_token_id": 4, "emb_layer_norm_before": False},
    }.get(family, {})
    config = transformers.AutoConfig.for_model(family, **(settings | changes))
    kind = getattr(
        transformers, "AutoModel" + (head if head is not None else "ForMaskedLM" if is_encoder else "ForCausalLM")
    )
    return randomise(kind.from_config(config, attn_implementation="eager"), seed), tokenizer


def t5(**changes):
    """A whole encoder-decoder, and a tokenizer that closes each text and opens none."""
    tokenizer = decoder_tokenizer()
    closing = processors.TemplateProcessing(single="$A <end>", special_tokens=[("<end>", 0)])
    tokenizer.backend_tokenizer.post_processor = closing
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 96, "num_layers": 3, "num_decoder_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=len(tokenizer), **sizes, **changes)
    return randomise(transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")), tokenizer


def inferred(name, **changes):
    family, settings = INFERRED[name]
    model, tokenizer = plain(family, **settings | changes)
    if family == "falcon":  # As it loads by default. Its eager attention counts ALiBi twice.
        model.config._attn_implementation = "sdpa"
    return model, tokenizer


@cache
def pair(family):
    """A plain model and the same one loaded. Tests share them, so none may change them."""
    model, tokenizer = plain(family)
    return model, mf.load(model, tokenizer=tokenizer)


def loaded(family):
    return pair(family)[1]


def folded(family):
    """The same model as a user has it after TransformerLens's own weight processing."""
    model, tokenizer = plain(family)
    hooked = mf.load(model, tokenizer=tokenizer)
    if ON_VERSION_3:
        hooked.process_weights_(center_unembed=family != "gemma2")
    else:
        hooked.enable_compatibility_mode(disable_warnings=True)
    return hooked


def problems(count=24):
    """Prompts of several lengths."""
    return mf.addition(operands=range(20)).train[:count]


def texts(count=12):
    return [text[: 120 + 9 * row] for row, text in enumerate(mf.sample_texts()[:count])]


def vit(head="ForImageClassification", **changes):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 96}
    config = transformers.ViTConfig(image_size=16, patch_size=4, **sizes, **changes)
    model = getattr(transformers, "AutoModel" + head).from_config(config)
    return randomise(model), transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})


def dinov2(**changes):
    """Its processor gives smaller images than its config names, as the published ones do."""
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 4, "mlp_ratio": 2}
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=24, patch_size=4, **sizes, **changes))
    return randomise(model), transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})


def whisper():
    """A whole encoder-decoder that takes one second of sound as 50 positions."""
    sizes = {"d_model": WIDTH, "encoder_layers": 3, "encoder_attention_heads": 4, "encoder_ffn_dim": 96}
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 8, "vocab_size": 8}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(num_mel_bins=8, max_source_positions=50, **sizes, **decoder, **tokens)
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    return randomise(transformers.WhisperForConditionalGeneration(config)), extractor


def wav2vec2(folder, **changes):
    vocabulary = folder / "vocab.json"
    vocabulary.write_text(
        str({c: i for i, c in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE"])}).replace("'", '"')
    )
    processor = transformers.Wav2Vec2Processor(
        transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer(str(vocabulary))
    )
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
    convolutions = {"conv_dim": (8, 8), "conv_stride": (16, 16), "conv_kernel": (16, 16), "num_conv_pos_embeddings": 8}
    config = transformers.Wav2Vec2Config(vocab_size=10, **sizes, **convolutions, **changes)
    return randomise(transformers.Wav2Vec2ForCTC(config)), processor


def planted_periods(periods, size=40, noise=0.0, load=mf.load):
    """A GPT-2 that repeats its last number, and problems for it.

    The number is embedded as waves of these periods. The MLP of layer 1, and nothing else, copies them to where the
    unembedding reads them.
    """
    tokenizer = decoder_tokenizer(numbers=size, spaced=10)
    model, _ = plain(
        "gpt2", tokenizer=tokenizer, hidden_size=128, activation_function="relu", tie_word_embeddings=False
    )
    angles = 2 * math.pi * torch.arange(size)[:, None] / torch.tensor(periods)
    waves = torch.cat([angles.cos(), angles.sin()], dim=1)
    count, ids = 2 * waves.shape[1], tokenizer.convert_tokens_to_ids([str(n) for n in range(size)])
    signed = torch.cat([waves, -waves], dim=1)  # They sum to zero, so LayerNorm's centring leaves them alone.
    generator, mlp = torch.Generator().manual_seed(0), model.transformer.h[1].mlp
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(float("ln_" in name and name.endswith("weight")))
        model.transformer.wte.weight[:, :count] = signed[0]
        model.transformer.wte.weight[ids, :count] = signed
        mlp.c_fc.weight[:count, :count] = torch.eye(count)
        mlp.c_proj.weight[:count, count : 2 * count] = torch.eye(count) - torch.eye(count).roll(count // 2, 1)
        mlp.c_proj.weight[:count, 2 * count :] = noise * torch.randn(count, 128 - 2 * count, generator=generator)
        model.lm_head.weight[ids, count : 2 * count] = signed
        model.lm_head.weight[ids, 2 * count :] = 0.3 * torch.randn(size, 128 - 2 * count, generator=generator)
    return load(model, tokenizer=tokenizer), mf.Problems([f"Put:{n}" for n in range(size)], range(size))


def planted_outlier(head, dim=17, layer=1):
    """A BERT whose output norm in one layer has a huge bias in one dimension, which the next layer alone reads."""
    model, tokenizer = plain("bert", head, num_labels=3)
    with torch.no_grad():
        for index, block in enumerate(model.base_model.encoder.layer):
            for norm in (block.attention.output.LayerNorm, block.output.LayerNorm):
                norm.weight[dim] = norm.bias[dim] = 0
            if index == layer:
                block.output.LayerNorm.bias[dim] = 12
            if index == layer + 1:
                block.attention.self.value.weight[:, dim] *= 8
        if hasattr(model, "classifier"):
            # Class 0 wins by what the dimension adds to the pooled state, which is spread over all the others.
            tokens, bias = (
                tokenizer(texts(1), return_tensors="pt"),
                model.bert.encoder.layer[layer].output.LayerNorm.bias,
            )
            pooled = model.bert(**tokens).pooler_output[0]
            bias[dim] = 0
            change = pooled - model.bert(**tokens).pooler_output[0]
            bias[dim] = 12
            model.classifier.weight[0] = 6 * change / change.square().sum()
            model.classifier.bias[0] = 4 - model.classifier.weight[0] @ pooled
    return model, tokenizer


def planted_super_weight(row=17, column=5):
    """A decoder whose first token gets a massive value from one weight of layer 1, and whose later layers need it.

    Only the BOS token's embedding has dimension 3, and only that makes the neuron fire. The massive value then makes
    dimension 3 small after the norm. Without it, a head of layer 2 carries that dimension into all the logits.
    """
    model, tokenizer = plain("llama", tokenizer=decoder_tokenizer(bos=True), tie_word_embeddings=False)
    blocks, head = model.model.layers, model.lm_head.weight
    with torch.no_grad():
        model.model.embed_tokens.weight[:, [3, row]] = 0
        model.model.embed_tokens.weight[0, 3] = 20
        for block in blocks:
            block.self_attn.o_proj.weight[[3, row]] = 0
            block.mlp.down_proj.weight[[3, row]] *= 0.01
        for matrix in (blocks[1].mlp.gate_proj, blocks[1].mlp.up_proj):
            matrix.weight[column] = 0
            matrix.weight[column, 3] = 5
        blocks[1].mlp.down_proj.weight[:, column] = 0
        blocks[1].mlp.down_proj.weight[row, column] = 3
        attention = blocks[2].self_attn
        attention.v_proj.weight[0] = attention.q_proj.weight[:16] = 0
        attention.v_proj.weight[0, 3] = 10
        attention.o_proj.weight[9, 0] = 1
        head[:, 9] = 0
        head[tokenizer.convert_tokens_to_ids("~"), 9] = 2
    return model, tokenizer


def rehooked(family):
    """The same model with our own hook points, as one that TransformerLens cannot load has."""
    from mechfourier.models.hooked import HookedModel
    from mechfourier.models.inference import family_for

    model, tokenizer = plain(family)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return HookedModel(model, family_for(model), tokenizer).eval()


def toy(seed=0, **changes):
    """A model as users build one in TransformerLens: no tokenizer, and by default no norms."""
    settings = {"n_layers": 2, "d_model": 32, "d_head": 8, "n_heads": 4, "d_mlp": 48, "n_ctx": 3, "act_fn": "relu"}
    settings |= {"d_vocab": 12, "d_vocab_out": 11, "normalization_type": None, "device": "cpu"} | changes
    torch.manual_seed(seed)  # TransformerLens draws the first weights from torch's own generator.
    if ON_VERSION_3:
        from transformer_lens import HookedTransformer, HookedTransformerConfig

        model = HookedTransformer(HookedTransformerConfig(**settings))
    else:
        from transformer_lens.config import TransformerBridgeConfig
        from transformer_lens.model_bridge import TransformerBridge

        model = TransformerBridge.boot_native(TransformerBridgeConfig(**settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn(weight.shape, generator=generator))
    return model.eval()
