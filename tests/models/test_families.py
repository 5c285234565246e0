"""The rows of the table of families against plain Hugging Face, and the check of a row that a user registers."""

import copy
import warnings
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import mechfourier as mf
from mechfourier.models import families
from mechfourier.models.copying import encoder_part
from mechfourier.models.hooked import find_module
from mechfourier.models.inference import family_for
from mechfourier.models.reference import main_output
from tests import tiny

BUILDERS = {
    "opt": lambda: tiny.plain("opt"),
    "post-norm opt": lambda: tiny.plain("opt", do_layer_norm_before=False, word_embed_proj_dim=32),
    "olmo2": lambda: tiny.plain("olmo2"),
    "mixtral": lambda: tiny.plain("mixtral"),
    "qwen3_moe": lambda: tiny.plain("qwen3_moe"),
    "modernbert": lambda: tiny.plain("modernbert"),
    "t5": tiny.t5,
    "dinov2": tiny.dinov2,
    "whisper": tiny.whisper,
}
DIMS = [3, 40]


@cache
def pair(name):
    """The plain model, or its encoder, and the whole one loaded."""
    plain, preprocessor = BUILDERS[name]()
    model = mf.load(plain, tokenizer=preprocessor)
    plain.set_attn_implementation("eager")
    return encoder_part(plain), model


def an_input(plain):
    generator = torch.Generator().manual_seed(0)
    if plain.main_input_name == "input_ids":
        return torch.randint(5, 90, (2, 20), generator=generator)
    return torch.randn((2, 3, 16, 16) if plain.main_input_name == "pixel_values" else (2, 8, 100), generator=generator)


def some_data(name):
    rng = np.random.default_rng(0)
    if name == "dinov2":
        return [Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)) for _ in range(3)]
    if name == "whisper":
        return mf.data.Audio([(rng.standard_normal(length), 16000) for length in (3200, 8000)])
    return [text[:length] for text, length in zip(tiny.texts(3), (40, 70, 55), strict=True)]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", BUILDERS)
def test_each_site_holds_what_plain_hugging_face_computes_there(name):
    plain, model = pair(name)
    family, given = family_for(plain).at(1), an_input(plain)
    block, seen = find_module(plain.base_model, family.blocks)[1], {}
    (attn,), (mlp,) = family.writers("attn"), family.writers("mlp")
    paths = {"attn": attn, "mlp": mlp, "ln1": family.norms[0], "ln2": family.norms[1]}
    modules = {site: find_module(block, path) for site, path in paths.items()} | {"resid": block}
    for site, module in modules.items():

        def halved(_module, _args, output, site=site):
            seen[site] = output if isinstance(output, torch.Tensor) else output[0]
            return seen[site] / 2 if isinstance(output, torch.Tensor) else (seen[site] / 2, *output[1:])

        with module.register_forward_hook(halved):
            wanted = main_output(plain(given))
        with mf.patched(model, mf.Intervention(lambda x: x / 2, sites=site, layers=1, positions="all")):
            assert_close(model(given), wanted)
    whole = plain(given, output_attentions=True)
    assert not torch.allclose(main_output(whole), wanted, atol=1e-3)
    logits, cached = model.run_with_cache(given)
    assert_close(logits, main_output(whole))
    assert_close(cached["blocks.1.attn.hook_pattern"], whole.attentions[1])


@pytest.mark.parametrize("name", BUILDERS)
def test_removing_a_dimension_equals_editing_the_norms(name):
    plain, model = pair(name)
    edited, given = copy.deepcopy(plain), an_input(plain)
    for path, module in edited.named_modules():
        is_removed = "Norm" in type(module).__name__ and not any(
            part in path for part in ("q_norm", "k_norm", "embeddings", "head")
        )
        if is_removed and (name != "post-norm opt" or path.endswith("final_layer_norm")):
            for weight in module.parameters():
                weight.data[DIMS] = 0
    with mf.patched(model, mf.zero_dims(DIMS)):
        assert_close(model(given), main_output(edited(given)))
    gains = mf.outliers.norm_weights(model).table.query("layer == 2")["gain"]
    family = family_for(plain)
    last_norm = find_module(plain.base_model, f"{family.blocks}.2.{family.norms[1]}")
    assert gains.to_numpy() == pytest.approx(last_norm.weight.detach().numpy())


@pytest.mark.parametrize("name", BUILDERS)
def test_the_shortcuts_change_no_score(name):
    model, conditions = pair(name)[1], {"early": mf.zero_dims(DIMS, layers=0), "late": mf.zero_dims(DIMS, layers=2)}
    datasets = [some_data(name)]
    if name in ("opt", "post-norm opt", "olmo2", "mixtral", "qwen3_moe"):
        datasets.append(tiny.problems(6))
    for data in datasets:
        position = "last" if isinstance(data, mf.Problems) else -2
        conditions["one"] = mf.Intervention(torch.zeros_like, sites="mlp", layers=1, positions=position)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The shortcuts")
            fast = mf.sweep(model, data, conditions, controls=0).table
        with mf.options(fast=False, batch_size=1):
            plain = mf.sweep(model, data, conditions, controls=0).table
        assert plain["damage"].abs().max() > 1e-4
        assert fast["loss"].to_numpy() == pytest.approx(plain["loss"].to_numpy(), abs=1e-4)


def test_the_default_position_is_refused_in_an_encoder_that_has_no_class_token():
    with pytest.raises(mf.InputError, match="only the closing token"):
        mf.sweep(pair("t5")[1], some_data("t5"), {"mute": mf.Intervention(torch.zeros_like)}, controls=0)


@pytest.mark.parametrize("name", ["opt", "olmo2", "mixtral", "qwen3_moe"])
def test_the_modules_add_up_to_the_models_own_logits_and_a_filter_acts(name):
    (plain, model), problems = pair(name), tiny.problems(6)
    logits = torch.stack([plain(problems[row].encode(model).tokens).logits[0, -1] for row in range(6)])
    wanted = logits[range(6), problems.encode(model).answer_ids].mean().item()
    assert mf.fourier.attribute(model, problems).table["logit"].sum() == pytest.approx(wanted, abs=1e-3)
    scores = mf.evaluate(model, problems)
    with mf.patched(model, mf.high_pass()):
        assert abs(mf.evaluate(model, problems).loss - scores.loss) > 1e-3


@pytest.mark.parametrize("name", ["opt", "modernbert", "t5"])
def test_padding_stays_out_of_the_linear_layers_ranges(name):
    model, texts = pair(name)[1], some_data(name)
    with mf.options(batch_size=1):
        alone = mf.outliers.channel_ranges(model, texts).maxima
    assert_close(mf.outliers.channel_ranges(model, texts).maxima, alone)


def test_what_a_family_lacks_is_refused():
    with pytest.raises(mf.InputError, match="mixture of experts"):
        mf.activations(pair("mixtral")[1], tiny.texts(1), sites="neuron")
    with pytest.raises(mf.InputError, match="no 'ln1' site in layer 0"):
        mf.activations(pair("modernbert")[1], tiny.texts(1), sites="ln1", layers=0)
    with pytest.raises(mf.InputError, match="do not sum"):
        mf.fourier_lens(pair("post-norm opt")[1], tiny.problems(2))
    with pytest.raises(mf.InputError, match="encoder_only=True"):
        mf.load(transformers.BartModel(transformers.BartConfig(d_model=16, encoder_layers=1, decoder_layers=1)))


def test_t5_reads_a_text_as_its_own_tokenizer_does(tmp_path):
    whole, tokenizer = tiny.t5()
    whole.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model, text = mf.load(tmp_path), tiny.texts(1)[0]
    wanted = whole.encoder(tokenizer(text, return_tensors="pt")["input_ids"]).last_hidden_state
    assert_close(mf.activations(model, [text], sites="ln_final", positions="all")["ln_final"], wanted[0])
    assert_close(model(text), wanted)


def test_the_silence_that_pads_a_whisper_clip_is_left_out_and_a_long_clip_is_refused():
    (plain, model), clips = pair("whisper"), some_data("whisper")
    found = mf.activations(model, clips, sites="ln_final", positions="all")
    assert found.index.groupby("example").size().tolist() == [10, 25]
    features = model.processor(clips.load(0, 16000), sampling_rate=16000, return_tensors="pt")["input_features"]
    assert_close(found["ln_final"][:10], plain(features).last_hidden_state[0, :10])
    with pytest.raises(mf.InputError, match="takes 1 s at most"):
        mf.evaluate(model, mf.data.Audio([(np.zeros(20000), 16000)]))


def checked(plain, **changes):
    plain = encoder_part(plain)
    with patch.dict(families._REGISTERED):
        mf.register_family(plain.config.model_type, replace(families.family_of(plain.config), **changes))
        family_for(plain)


def test_every_built_in_row_passes_the_check_that_a_users_gets(tmp_path):
    special = {
        "vit": [tiny.vit()],
        "wav2vec2": [tiny.wav2vec2(tmp_path, do_stable_layer_norm=stable) for stable in (False, True)],
        "whisper": [tiny.whisper()],
        "t5": [tiny.t5(), tiny.t5(feed_forward_proj="gated-gelu")],
    }
    for name in families._BUILT_IN:
        for plain, _ in special.get(name) or [tiny.plain(name)]:
            checked(plain)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"attn_proj": "self_attn.q_proj"}, "do not add up"),
        ("llama", {"attn_proj": "mlp.down_proj", "mlp_proj": "self_attn.o_proj"}, "run after"),
        ("llama", {"norms": ("post_attention_layernorm", "input_layernorm")}, "run after"),
        ("llama", {"norms": ("input_layernorm", "self_attn.o_proj")}, "is not a norm"),
        ("llama", {"post_norm": True}, "do not add up"),
        ("llama", {"attention": "mlp"}, "returns no pattern"),
        ("llama", {"final_norm": "layers.2.input_layernorm"}, "last block's output"),
        ("gemma", {"gain_offset": False}, "gain_offset=False"),
        ("gemma2", {"write_norms": None}, "do not add up"),
        ("bert", {"post_norm": False}, "do not add up"),
        ("bert", {"embedding_norm": "embeddings.word_embeddings"}, "does not enter the first block"),
    ],
)
def test_a_row_that_names_the_wrong_module_is_refused(family, changes, message):
    with pytest.raises(mf.InputError, match=message):
        checked(tiny.plain(family)[0], **changes)


def test_a_registered_family_that_transformer_lens_lacks_is_checked_as_it_loads(monkeypatch):
    monkeypatch.setattr(families, "_REGISTERED", {})
    plain, tokenizer = tiny.plain("electra", "ForMaskedLM", tiny.encoder_tokenizer(), embedding_size=tiny.WIDTH)
    mf.register_family("electra", families._BUILT_IN["bert"])
    assert_close(mf.load(plain, tokenizer=tokenizer)(an_input(plain)), plain(an_input(plain)).logits)
    mf.register_family("electra", replace(families._BUILT_IN["bert"], attn_proj="attention.self.value"))
    with pytest.raises(mf.InputError, match="registered for 'electra' does not fit"):
        mf.load(plain, tokenizer=tokenizer)
