"""Decoders that have no row, in both halves of the toolkit, against plain Hugging Face."""

import copy
import math
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import mechfourier as mf
from mechfourier.core.edit import Point
from mechfourier.models import families
from mechfourier.models.backends import backend_of
from mechfourier.models.hooked import HookedModel, use_eager_attention
from mechfourier.models.hooks import tapped
from mechfourier.models.inference import family_for
from tests import tiny

TOKENS = torch.randint(5, 90, (2, 30), generator=torch.Generator().manual_seed(0))
HYBRIDS = ["qwen3_5", "qwen3_next", "lfm2"]
DIMS = [3, 40]
every_family = pytest.mark.parametrize("name", tiny.INFERRED)

# As the libraries' source has it: the modules whose outputs a block adds, and the norms that read the stream.
_LLAMA = ("self_attn.o_proj", "mlp", "input_layernorm", "post_attention_layernorm")
_AFTER = ("post_attention_layernorm", "post_feedforward_layernorm")
_DENSE = ("self_attention.dense", "mlp.dense_4h_to_h")
PARTS = {
    "olmo3": (*_AFTER, *_AFTER),
    "cohere": _LLAMA[:3],
    "gemma4": (*_AFTER, "input_layernorm", "pre_feedforward_layernorm"),
    "gemma4 mixture": (*_AFTER, "input_layernorm", "pre_feedforward_layernorm"),
    "bloom": (*_DENSE, *_LLAMA[2:]),
    "falcon 7b": (*_DENSE, "input_layernorm"),
    "falcon 40b": (*_DENSE, "ln_attn", "ln_mlp"),
    "falcon 11b": (*_DENSE, "input_layernorm"),
    "falcon rw": (*_DENSE, *_LLAMA[2:]),
    "qwen3_5": ("linear_attn", *_LLAMA[1:]),
    "qwen3_next": ("linear_attn", *_LLAMA[1:]),
    "lfm2": ("conv", "feed_forward", "operator_norm", "ffn_norm"),
}


@cache
def pair(name):
    plain, tokenizer = tiny.inferred(name)
    return plain.requires_grad_(False), mf.load(plain, tokenizer=tokenizer)


@cache
def with_own_hooks(name):
    """As on a version of TransformerLens that lacks the architecture."""
    plain, model = pair(name)
    return HookedModel(copy.deepcopy(plain), model.family, model.tokenizer).eval()


def blocks_of(plain):
    return plain.transformer.h if hasattr(plain, "transformer") else plain.model.layers


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


def with_output(module, change):
    def hook(_module, _args, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    return module.register_forward_hook(hook)


def read(model, point, tokens=TOKENS):
    backend, seen = backend_of(model), []
    with tapped(backend, backend.tap(point), seen.append), torch.no_grad():
        model(tokens)
    return seen[0]


@pytest.mark.parametrize("own_hooks", [False, True])
@every_family
def test_each_site_holds_what_plain_hugging_face_adds_and_an_edit_there_does_the_same(name, own_hooks):
    plain, model = pair(name)[0], with_own_hooks(name) if own_hooks else pair(name)[1]
    block, factor = blocks_of(plain)[2], getattr(plain.config, "residual_multiplier", 1)
    paths = dict(zip(("attn", "mlp", "ln1", "ln2"), PARTS.get(name, _LLAMA), strict=False)) | {"resid": ""}
    assert_close(model(TOKENS), plain(TOKENS).logits)
    for site, path in paths.items():
        seen = []

        def halved(x, seen=seen):
            seen.append(x.clone())
            return x / 2

        with ExitStack() as stack:
            if (name, site) == ("gemma4", "mlp"):  # The per-layer embedding, which reads the MLP's output, joins it.
                stack.enter_context(with_output(block.get_submodule(path), lambda x, own=seen: own.append(x) or x))
                stack.enter_context(
                    with_output(block.post_per_layer_input_norm, lambda x, own=seen: halved(x) - own[0] / 2)
                )
            else:
                stack.enter_context(with_output(block.get_submodule(path), halved))
            wanted = plain(TOKENS).logits
        assert_close(read(model, Point(site, 2)), sum(seen) * (factor if site in ("attn", "mlp") else 1))
        with mf.patched(model, mf.Intervention(lambda x: x / 2, sites=site, layers=2, positions="all")):
            assert_close(model(TOKENS), wanted)


@every_family
def test_the_shortcuts_change_no_score(name):
    model = pair(name)[1]
    conditions = {"early": mf.zero_dims(DIMS, layers=0), "late": mf.zero_dims(DIMS, layers=2)}
    for data, position in ((tiny.problems(4), "last"), ([text[:50] for text in tiny.texts(2)], -2)):
        conditions["one"] = mf.Intervention(torch.zeros_like, sites="mlp", layers=1, positions=position)
        conditions["two"] = mf.Intervention(torch.zeros_like, sites="attn", layers=2, positions=position)
        fast = mf.sweep(model, data, conditions, controls=0).table
        with mf.options(fast=False, batch_size=1):
            plain = mf.sweep(model, data, conditions, controls=0).table
        assert plain["damage"][1:].abs().min() > 0
        assert fast["loss"].to_numpy() == pytest.approx(plain["loss"].to_numpy(), abs=1e-4)


@every_family
def test_only_a_model_that_a_mask_and_positions_steer_shares_prefixes(name):
    backend = backend_of(with_own_hooks(name))
    cannot = name in HYBRIDS or name.startswith(("bloom", "falcon"))
    assert (backend.prefixes(8) is None) == cannot
    assert backend.resumes == (name not in ("gemma4", "bloom"))  # Shared keys, and ALiBi's layout.


@every_family
def test_a_prompt_padded_on_the_left_gives_what_it_gives_alone(name):
    model, mask = pair(name)[1], torch.ones_like(TOKENS)
    mask[0, :9] = 0
    with mf.patched(model, mf.zero_dims(DIMS)):
        assert_close(model(TOKENS, attention_mask=mask)[0, 9:], model(TOKENS[:1, 9:])[0])


@every_family
def test_the_lens_and_the_modules_add_up_to_the_models_own_logits_and_a_filter_takes_its_periods_out(name):
    (plain, model), problems = pair(name), tiny.problems(4)
    logits = torch.stack([plain(problems[row].encode(model).tokens).logits[0, -1] for row in range(4)])
    if cap := getattr(plain.config, "final_logit_softcapping", None):
        logits = cap * (logits / cap).atanh()
    wanted = logits[range(4), problems.encode(model).answer_ids].mean().item()
    assert mf.fourier.attribute(model, problems).table["logit"].sum() == pytest.approx(wanted, abs=1e-3)

    table = mf.fourier.number_logits(model, problems[0]).table
    read = {site: torch.tensor(own["logit"].tolist()).view(3, -1) for site, own in table.groupby("site")}
    study = mf.Study(model, problems[0])
    ids, states = list(study.numbers.token_ids), study.mean(sites=["embed", "resid"])
    assert_close(read["resid"][-1], logits[0, ids])
    readout, last = study.readout(ids), states["resid", 2]
    kept = math.prod(float(getattr(block, "layer_scalar", 1)) for block in blocks_of(plain))
    rest = readout.directions @ states["embed", None] * kept / readout.scale(last) + readout.bias
    assert_close((read["attn"] + read["mlp"]).sum(0) + rest.float(), logits[0, ids])
    with mf.patched(model, mf.high_pass()):
        filtered = mf.fourier_lens(model, problems).table.query("site == 'mlp' and period > 10")["magnitude"]
    assert filtered.max() < 1e-3 * mf.fourier_lens(model, problems).table["magnitude"].max()


@every_family
def test_trace_patches_a_head_as_a_hook_on_plain_hugging_face_does(name):
    plain, model = pair(name)
    ours, theirs = (model.tokenizer(text, return_tensors="pt")["input_ids"] for text in ("3 4:", "8 1:"))
    ids = model.tokenizer.convert_tokens_to_ids([str(number) for number in range(20)])
    gains = (plain(theirs).logits - plain(ours).logits)[0, -1, ids]
    low, high = int(gains.argmin()), int(gains.argmax())  # Answers that even random weights tell apart.
    table = mf.trace(model, mf.Problems(["3 4:"], [low]), mf.Problems(["8 1:"], [high]), circuit=False).table
    assert set(table["layer"]) == ({1} if name in HYBRIDS else {0, 1, 2})
    block, kept = blocks_of(plain)[1], []
    attention = getattr(block, "self_attn", None) or block.self_attention
    projection = next(getattr(attention, own) for own in ("o_proj", "dense", "out_proj") if hasattr(attention, own))

    def difference(tokens):
        logits = plain(tokens).logits[0, -1]
        return logits[ids[high]] - logits[ids[low]]

    def patch(_module, args):
        heads = args[0].unflatten(-1, (4, -1)).clone()
        kept.append(heads)
        heads[:, -1, 2] = kept[0][:, -1, 2]
        return heads.flatten(-2)

    with projection.register_forward_pre_hook(patch):
        source, patched = difference(theirs), difference(ours)
    wanted = (patched - difference(ours)) / (source - difference(ours))
    assert table.query("layer == 1 and unit == 2")["recovery"].item() == pytest.approx(float(wanted), abs=2e-3)


@contextmanager
def without_dims(name, dims):
    base, names = pair(name)[0].base_model, PARTS.get(name, _LLAMA)[2:]
    final = next(getattr(base, own) for own in ("norm", "ln_f", "embedding_norm") if hasattr(base, own))
    with ExitStack() as stack:
        for norm in (final, *(block.get_submodule(own) for block in blocks_of(pair(name)[0]) for own in names)):
            stack.enter_context(with_output(norm, lambda x: x.index_fill(-1, torch.tensor(dims), 0)))
        yield


@every_family
def test_removing_a_dimension_equals_zeroing_the_norms_outputs(name):
    plain, model = pair(name)
    with without_dims(name, DIMS):
        wanted = plain(TOKENS).logits
    with mf.patched(model, mf.zero_dims(DIMS)):
        assert_close(model(TOKENS), wanted)


@every_family
def test_a_saved_folder_shows_its_planted_massive_value_and_its_sinks(name, tmp_path):
    plain, tokenizer = tiny.inferred(name, tie_word_embeddings=False)
    with torch.no_grad():
        plain.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids("~"), 17] = 1e5
        if name == "bloom":  # Its embeddings are normalised, which leaves all but that token small here.
            plain.transformer.word_embeddings_layernorm.weight[17] = 1e3
            plain.transformer.word_embeddings.weight[:, 17].clamp_(min=0).floor_()
    plain.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model, text = mf.load(tmp_path), "~" + tiny.texts(1)[0]
    tokens, states = tokenizer(text, return_tensors="pt")["input_ids"], []
    with with_output(blocks_of(plain)[1], lambda x: states.append(x) or x), torch.no_grad():
        logits = plain(tokens).logits
    assert_close(model(tokens), logits)
    use_eager_attention(plain)
    assert_close((whole := plain(tokens, output_attentions=True)).logits, logits)
    patterns = torch.cat([own for own in whole.attentions if own is not None]).detach()
    found = mf.outliers.massive_activations(model, [text], controls=0)
    assert found.dims == [17]
    assert found.table.query("layer == 1 and position == 0")["value"].item() == pytest.approx(
        states[0][0, 0, 17].item(), 1e-4
    )
    sinks = mf.outliers.attention_sinks(model, [text]).table
    assert sinks["layer"].unique().tolist() == ([1] if name in HYBRIDS else [0, 1, 2])
    assert ("to_learnt" in sinks) == (name == "gpt_oss")
    last, window = sinks[sinks["layer"] == sinks["layer"].max()], families.windows_of(plain.config)[-1]
    assert_close(torch.tensor(last["attention"].to_numpy()).float(), patterns[-1, :, :window, 0].mean(1))


@every_family
def test_rounding_the_weights_equals_rounding_those_of_plain_hugging_face(name):
    plain, model = pair(name)
    rounded = copy.deepcopy(plain)
    for path, module in blocks_of(rounded).named_modules():
        matrices = [module.weight] if isinstance(module, nn.Linear) else []
        if path.endswith("experts"):
            matrices = [own.mT if name == "gpt_oss" else own for own in (module.gate_up_proj, module.down_proj)]
        for matrix in [] if "router" in path or "expert_gate" in path else matrices:
            step = matrix.abs().amax(-1, keepdim=True) / 7
            matrix.copy_((matrix / step).round() * step)
    with mf.patched(model, mf.quantized(bits=4, inputs=None)):
        assert_close(model(TOKENS), rounded(TOKENS).logits)


def test_what_a_layer_lacks_is_passed_over_or_refused():
    model, texts = pair("qwen3_5")[1], tiny.texts(3)
    assert list(mf.activations(model, texts, sites="head")) == [("head", 1)]
    for site, layer in (("head", 0), ("query", 1)):  # Its projection to queries also makes a gate.
        with pytest.raises(mf.InputError, match=f"no '{site}' site in layer {layer}"):
            mf.activations(model, texts, sites=site, layers=layer)
    assert set(mf.fourier.head_lens(model, tiny.problems(4)).table["layer"]) == {1}
    assert set(mf.outliers.attention_correlation(model, texts, DIMS, controls=2).table["layer"]) == {1}
    assert mf.outliers.attention_maps(model, texts[0], DIMS, controls=0).provenance["layer"] == 1


def test_granites_neurons_write_through_its_multiplier():
    model = pair("granite")[1]
    matrix = mf.Study(model).parts.projection(Point("neuron", 1))
    assert_close(read(model, Point("neuron", 1)) @ matrix, read(model, Point("mlp", 1)))
    mf.Study(model).require_sum("head")


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_the_writers_of_a_plane_and_the_embedding_make_all_of_it(name):
    model, task = pair(name)[1], mf.addition(operands=range(20))
    planes = mf.fourier.fit_planes(model, task.train[:80], periods=[5])
    found = mf.fourier.plane_writers(model, planes, task.validation[:8], task.test[:8], layer=2, top=0)
    assert found.table["share"].sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", ["granite", "gemma4", "bloom", "lfm2"])
def test_what_is_inferred_does_not_depend_on_the_precision_or_the_weights(name):
    plain = tiny.inferred(name)[0].bfloat16()
    for module in plain.modules():
        if isinstance(module, nn.Linear) and module.out_features == tiny.WIDTH:
            module.weight.data *= 1e-4  # Its writes vanish in the stream's rounding.
    for ours, wanted in zip(family_for(plain).layers, pair(name)[1].family.layers, strict=True):
        assert (ours.writes, ours.norms) == (wanted.writes, wanted.norms)
        assert ours.stream_factor == pytest.approx(wanted.stream_factor, rel=1e-2)


@pytest.mark.parametrize("name", ["gpt2", "gptj", "gpt_neox", "phi3", "gemma2", "olmo2", "opt", "roberta", "esm"])
def test_inference_finds_the_rows_that_are_written_out(name, monkeypatch):
    plain = tiny.plain(name)[0]
    wanted = families.family_of(plain.config)
    monkeypatch.setattr(families, "_BUILT_IN", {})
    found = family_for(plain)
    for entry in ("blocks", "norms", "attn_proj", "mlp_proj", "qkv", "qkv_by_head", "final_norm", "embedding_norm"):
        assert getattr(found, entry) == getattr(wanted, entry)
    assert (found.post_norm, found.position_embeddings) == (wanted.post_norm, wanted.position_embeddings)
    assert [found.writers(site) for site in ("attn", "mlp")] == [wanted.writers(site) for site in ("attn", "mlp")]


_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8, "num_key_value_heads": 2}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_group": 1, "topk_group": 1}
OTHERS = {
    "exaone4": {"num_key_value_heads": 2},
    "gpt_bigcode": {},
    "mpt": {},
    "persimmon": {},
    "glm4_moe": _ROUTED | {"num_key_value_heads": 2, "first_k_dense_replace": 1},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128, "attention_out_multiplier": 0.5, "ssm_out_multiplier": 0.3},
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_add_up_to_their_own_logits_with_and_without_the_shortcuts(name):
    plain, tokenizer = tiny.plain(name, **OTHERS[name])
    model, problems = mf.load(plain, tokenizer=tokenizer), tiny.problems(3)
    logits = torch.stack([plain(problems[row].encode(model).tokens).logits[0, -1] for row in range(3)])
    wanted = logits[range(3), problems.encode(model).answer_ids].mean().item()
    assert mf.fourier.attribute(model, problems).table["logit"].sum() == pytest.approx(wanted, abs=1e-3)
    conditions = {layer: mf.zero_dims(DIMS, layers=layer) for layer in (0, 2)}
    fast = mf.sweep(model, problems, conditions, controls=0).table["loss"]
    with mf.options(fast=False):
        assert fast.tolist() == pytest.approx(mf.sweep(model, problems, conditions, controls=0).table["loss"].tolist())


def test_a_model_that_a_run_does_not_explain_is_refused_with_the_reason():
    plain, tokenizer = tiny.plain("albert", "ForMaskedLM", tiny.encoder_tokenizer())
    with pytest.raises(mf.InputError, match=r"no list with a block for each layer.*register_family\('albert'"):
        mf.load(plain, tokenizer=tokenizer)
    with pytest.raises(mf.InputError, match="not its input and what two modules write"):
        family_for(tiny.inferred("bloom", apply_residual_connection_post_layernorm=True)[0])


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_a_saved_multimodal_model_gives_its_text_part(name, tmp_path):
    text, tokenizer = tiny.inferred(name, pad_token_id=0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": tiny.WIDTH, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(name, text_config=text.config.to_dict(), vision_config=vision)
    whole = tiny.randomise(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    whole.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = mf.load(tmp_path)
    assert_close(model(TOKENS), whole(input_ids=TOKENS).logits)
    assert mf.Study(model).parts.norm_sites() == ("ln1", "ln2", "ln_final")


def test_gpt_oss_is_expanded_from_mxfp4(tmp_path):
    plain, tokenizer = tiny.inferred("gpt_oss")
    grid, stored = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), dict(plain.state_dict())
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = stored.pop(name).mT
        codes = torch.randint(16, weight.shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
        weight.copy_(torch.cat([grid, -grid])[codes.long()] / 32)
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).unflatten(-1, (-1, 16))
        stored[f"{name}_scales"] = torch.full(stored[f"{name}_blocks"].shape[:-1], 127 - 5, dtype=torch.uint8)
    wanted = plain(TOKENS).logits
    plain.config.update({"quantization_config": {"quant_method": "mxfp4"}, "architectures": ["GptOssForCausalLM"]})
    plain.config.save_pretrained(tmp_path)
    save_file(stored, tmp_path / "model.safetensors")
    assert_close(mf.load(tmp_path, tokenizer=tokenizer)(TOKENS), wanted)


@pytest.mark.parametrize("name", ["smollm3", "olmo3", "cohere", "gemma4", "falcon 40b", "qwen3_5"])
def test_find_outliers_gives_the_damage_that_plain_hugging_face_takes(name):
    (plain, model), texts = pair(name), [text[:100] for text in tiny.texts(4)]
    found = mf.find_outliers(model, texts, controls=2)
    row = found.table.dropna(subset="damage").iloc[0]
    tokens = [model.tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]

    def loss():
        return sum(plain(own, labels=own).loss * (own.numel() - 1) for own in tokens) / sum(
            own.numel() - 1 for own in tokens
        )

    with without_dims(name, [int(row["dim"])]):
        damaged = loss()
    assert row["damage"] == pytest.approx(float(damaged - loss()), abs=1e-4)
