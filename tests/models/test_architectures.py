"""Architectures with something unusual in them are read as plain Hugging Face computes them, or are refused."""

import warnings

import pytest
import torch
import transformers
from einops import rearrange

import mechfourier as mf
from mechfourier.core.edit import Point
from mechfourier.models.backends import backend_of
from mechfourier.models.hooks import tapped
from mechfourier.models.readout import readout, require_linear_writers
from tests import tiny

needs_version_4 = pytest.mark.skipif(tiny.ON_VERSION_3, reason="TransformerLens 3.9 lacks this architecture")
TOKENS = torch.randint(5, 90, (1, 100), generator=torch.Generator().manual_seed(0))
WINDOW = {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 1}
LONG_ROPE = {
    "original_max_position_embeddings": 24,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "attention_factor": 1.0,
        "original_max_position_embeddings": 24,
    },
}
# Only the slowest waves are stretched, which a few tokens cannot show.
SLOW_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 129}
SLOW_ROPE |= {"low_freq_factor": 0.01, "high_freq_factor": 0.02}


def loaded(plain, tokenizer):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TransformerLens .* could not take")
        return mf.load(plain, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_oss", {}),
        ("olmoe", {}),
        pytest.param("granitemoe", {"num_local_experts": 4}, marks=needs_version_4),
        pytest.param(
            "qwen2_moe",
            {"num_experts": 4, "num_key_value_heads": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
            marks=needs_version_4,
        ),
    ],
)
def test_an_unlisted_mixture_of_experts_has_no_neurons_but_its_output_is_read(family, changes):
    plain, tokenizer = tiny.plain(family, **changes)
    model, text, written = loaded(plain, tokenizer), tiny.texts(1)[0], []
    with pytest.raises(mf.InputError, match="mixture of experts"):
        mf.activations(model, [text], sites="neuron", layers=1)
    with pytest.raises(mf.InputError, match="mixture of experts"):
        mf.patched(model, mf.Intervention(torch.zeros_like, sites="neuron")).__enter__()
    block = plain.model.layers[1]
    experts = block.block_sparse_moe if family == "granitemoe" else block.mlp
    with experts.register_forward_hook(lambda _, args, out: written.append(out[0] if type(out) is tuple else out)):
        plain(**tokenizer(text, return_tensors="pt"))
    read = mf.activations(model, [text], sites="mlp", layers=1, positions="all")["mlp", 1]
    torch.testing.assert_close(read, written[0][0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        "llama",
        "gemma",
        *(pytest.param(name, marks=needs_version_4) for name in ("gemma4_text", "cohere", "nemotron", "olmo")),
    ],
)
def test_the_readout_is_the_models_own_norm_and_head(family, dtype):
    plain, tokenizer = tiny.plain(family, num_key_value_heads=4)
    plain = plain.to(dtype)
    ours = readout(backend_of(loaded(plain, tokenizer)), range(50))
    # A stream with a mean shows whether the norm takes it out.
    stream = 1 + torch.randn(5, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    norm = plain.transformer.ln_f if family == "gpt2" else plain.model.norm
    plain.float()
    wanted = plain.lm_head(norm(stream))[:, :50] * getattr(plain.config, "logit_scale", 1)
    assert (ours.logits(stream) - wanted).norm() < (1e-5 if dtype is torch.float32 else 1e-2) * wanted.norm()


def test_a_norm_of_another_kind_is_refused():
    model = tiny.rehooked("llama")
    model.original_model.model.norm.forward = torch.tanh
    with pytest.raises(mf.InputError, match="neither a LayerNorm nor an RMSNorm"):
        mf.fourier_lens(model, tiny.problems(4))


@pytest.mark.parametrize(
    ("path", "check", "message"),
    [
        ("lm_head", lambda backend: readout(backend, [0]), "not a final norm"),
        ("model.layers.1", lambda backend: readout(backend, [0]), "do not sum"),
        ("model.layers.1.mlp.down_proj", lambda backend: require_linear_writers(backend, "neuron"), "do not add up"),
    ],
)
def test_bf16s_rounding_does_not_excuse_a_scale_of_a_twentieth(path, check, message):
    check(backend_of(tiny.rehooked("llama").bfloat16()))
    model = tiny.rehooked("llama").bfloat16()
    module = model.original_model.get_submodule(path)
    usual = module.forward
    module.forward = lambda *args, **kwargs: 1.05 * usual(*args, **kwargs)
    with pytest.raises(mf.InputError, match=message):
        check(backend_of(model))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", WINDOW),
        ("qwen3", WINDOW),
        ("mistral", {"sliding_window": 16}),
        ("gpt_oss", {}),
        ("phi3", LONG_ROPE),
        ("qwen2", {"rope_parameters": SLOW_ROPE}),
    ],
)
def test_a_text_far_longer_than_the_trial_input_gives_the_models_own_logits(family, changes):
    plain, tokenizer = tiny.plain(family, **changes)
    wanted = plain(TOKENS).logits
    assert (loaded(plain, tokenizer)(TOKENS) - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize("fast", [True, False])
def test_a_short_text_keeps_its_own_rotary_frequencies_beside_a_long_one(fast):
    plain, tokenizer = tiny.plain("phi3", **LONG_ROPE)
    model, texts = loaded(plain, tokenizer), [tiny.texts(1)[0][:30], tiny.texts(8)[-1]]
    rows = [tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]
    assert rows[0].numel() < 24 < rows[1].numel()
    wanted = torch.cat([plain.model(row).last_hidden_state[0] for row in rows])
    with mf.options(fast=fast):
        read = mf.activations(model, texts, sites="ln_final", positions="all")["ln_final"]
    torch.testing.assert_close(read, wanted, atol=1e-4, rtol=1e-4)


def plain_queries_keys_and_values(plain, given):
    """What the first layer hands to its attention function. At position 0, no rotary scheme turns anything."""
    seen = []

    def note(module, *args, **kwargs):
        seen.append([rearrange(x, "batch head pos d -> batch pos head d") for x in args[:3]])
        return transformers.AttentionInterface()["sdpa"](module, *args, **kwargs)

    transformers.AttentionInterface.register("noting", note)
    plain.set_attn_implementation("noting")
    plain(given)
    plain.set_attn_implementation("eager")
    return seen[0]


@pytest.mark.parametrize("own_hooks", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "phi3", "bert", "modernbert"])
def test_queries_keys_and_values_are_those_of_plain_hugging_face(family, own_hooks):
    plain, tokenizer = tiny.plain(family)
    model, given = tiny.rehooked(family) if own_hooks else loaded(plain, tokenizer), TOKENS[:, :1].repeat(2, 1)
    backend, seen = backend_of(model), []
    for site in ("query", "key", "value"):
        with tapped(backend, backend.tap(Point(site, 0)), seen.append):
            model(given)
    for ours, wanted in zip(seen, plain_queries_keys_and_values(plain, given), strict=True):
        torch.testing.assert_close(ours, wanted, atol=1e-5, rtol=1e-4)
