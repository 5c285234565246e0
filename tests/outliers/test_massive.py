"""Massive activations, sinks, super weights and high-norm patches, against plain Hugging Face and planted signals."""

import copy
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import mechfourier as mf
from mechfourier.models.backends import backend_of, stretches
from mechfourier.models.hooked import find_module
from mechfourier.models.inference import family_for
from mechfourier.outliers.massive.survey import kurtosis
from tests import tiny

TEXTS = [text[: 90 + 4 * row] for row, text in enumerate(tiny.texts(6))]
WHOLE = {"max_tokens": 128}


@pytest.fixture(scope="module")
def planted():
    plain, tokenizer = tiny.planted_super_weight()
    return plain, mf.load(plain, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def found(planted):
    return mf.outliers.massive_activations(planted[1], TEXTS, **WHOLE)


def token_ids(model):
    return [model.tokenizer(text, return_tensors="pt")["input_ids"] for text in TEXTS]


@torch.no_grad()
def plain_loss(plain, rows):
    return sum(float(plain(ids, labels=ids).loss) * (ids.shape[1] - 1) for ids in rows) / sum(
        ids.shape[1] - 1 for ids in rows
    )


@torch.no_grad()
def plain_stream(plain, ids):
    states = []
    handles = [block.register_forward_hook(lambda _m, _a, x: states.append(x[0])) for block in plain.model.layers]
    plain(ids)
    for handle in handles:
        handle.remove()
    return torch.stack(states)


@contextmanager
def first_token_set(plain, value=lambda x: 0, layers=(1, 2)):
    """Dimension 17 of the first token, after each of these layers, wherever it is above 100."""

    def change(_module, _args, x):
        if x[0, 0, 17].abs() > 100:
            x[:, 0, 17] = value(x[:, 0, 17])

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(plain.model.layers[layer].register_forward_hook(change))
        yield


def test_the_massive_values_are_those_that_the_rule_gives_text_by_text(planted, found):
    plain, model = planted
    wanted = {}
    for example, ids in enumerate(token_ids(model)):
        for layer, x in enumerate(plain_stream(plain, ids)):
            for position, dim in ((x.abs() > 100) & (x.abs() > 1000 * x.abs().median())).nonzero().tolist():
                wanted[example, layer, dim, position] = float(x[position, dim])
    assert found.table.set_index(["example", "layer", "dim", "position"])["value"].to_dict() == pytest.approx(wanted)
    assert found.dims == [17]
    assert set(found.table["token"]) == {"<end>"}
    assert found.sources[["layer", "dim", "pieces"]].to_numpy().tolist() == [[1, 17, len(TEXTS)]]


def test_kurtosis_follows_its_definition_with_and_without_the_massive_tokens(planted, found):
    streams = [plain_stream(planted[0], ids) for ids in token_ids(planted[1])]
    for column, start in (("kurtosis", 0), ("kurtosis_without", 1)):
        sizes = torch.cat([x[:, start:] for x in streams], dim=1).double().square().mean(1).sqrt()
        wanted = sizes.pow(4).mean(1) / sizes.square().mean(1).square()
        assert found.layers[column].to_numpy() == pytest.approx(wanted.numpy(), rel=1e-4)
    assert kurtosis(torch.stack([torch.ones(8), torch.eye(8)[0]])).tolist() == [1, 8]


def test_a_planted_bias_is_needed_and_its_mean_serves(planted, found):
    plain, model = planted
    with first_token_set(plain):
        wanted = plain_loss(plain, token_ids(model))
    intact, zero, mean = found.tests["loss"]
    assert [intact, zero, mean] == pytest.approx([plain_loss(plain, token_ids(model)), wanted, intact], abs=1e-4)
    assert "constant bias" in found.summary()
    assert len(found.draws.query("control == 'push'")) == 19
    with mf.patched(model, found.zeroed()):
        assert mf.evaluate(model, TEXTS).loss == pytest.approx(wanted, abs=1e-4)


def written_twice():
    """The MLP of layer 0 writes the massive value too. If that is taken away, layer 1 writes it again."""
    plain, tokenizer = tiny.planted_super_weight()
    first, second = (block.mlp for block in plain.model.layers[:2])
    first.load_state_dict(second.state_dict())
    return plain, mf.load(plain, tokenizer=tokenizer)


def test_a_value_that_a_later_layer_writes_again_is_removed_there_too():
    plain, model = written_twice()
    rows = token_ids(model)
    with first_token_set(plain, layers=[0]):
        assert plain_loss(plain, rows) == pytest.approx(mf.evaluate(model, TEXTS).loss, abs=0.05)
    with first_token_set(plain, layers=[0, 1, 2]):
        wanted = plain_loss(plain, rows)
    result = mf.outliers.massive_activations(model, TEXTS, **WHOLE)
    assert result.tests["loss"][1] == pytest.approx(wanted, abs=1e-4)
    assert "constant bias that the model needs" in result.summary()
    with mf.patched(model, result.zeroed()):
        assert mf.outliers.massive_activations(model, TEXTS).dims == []
    sinks = mf.outliers.attention_sinks(model, TEXTS, max_tokens=24).table
    with first_token_set(plain, layers=[0, 1, 2]), torch.no_grad():
        last = [plain(ids[:, :24], output_attentions=True).attentions[2][..., 0].mean(-1) for ids in rows]
    assert sinks["attention_without"][8:].tolist() == pytest.approx(torch.cat(last).mean(0).tolist(), abs=1e-5)


def test_a_value_that_comes_back_in_another_dimension_is_followed_there():
    plain, tokenizer = tiny.planted_super_weight()
    first, second = (block.mlp for block in plain.model.layers[:2])
    first.load_state_dict(second.state_dict())
    second.down_proj.weight.data[[17, 30], 5] = torch.tensor([0.0, 3.0])
    model = mf.load(plain, tokenizer=tokenizer)
    result = mf.outliers.massive_activations(model, TEXTS, controls=0, **WHOLE)
    assert result.dims == [17]
    assert result.tests["effect"][1] == "harmful"
    with mf.patched(model, result.zeroed()):
        assert mf.outliers.massive_activations(model, TEXTS).dims == []


def test_values_that_are_not_known_to_be_gone_are_never_called_unneeded(found):
    harmless = found.tests.assign(effect="harmless")
    assert "does not need them" in replace(found, tests=harmless).summary()
    assert "cannot tell" in replace(found, tests=harmless, gone=False).summary()


def test_each_half_of_the_texts_gets_the_mean_of_the_other():
    plain, tokenizer = tiny.plain("llama", tie_word_embeddings=False)
    ids = tokenizer.convert_tokens_to_ids(["@", "#"])
    plain.model.embed_tokens.weight.data[ids, 17] = torch.tensor([4000.0, -4000.0])
    texts = ["@" + TEXTS[0], "#" + TEXTS[1]]
    result = mf.outliers.massive_activations(mf.load(plain, tokenizer=tokenizer), texts, controls=0, **WHOLE)

    with first_token_set(plain, torch.neg, layers=[0]):
        wanted = plain_loss(plain, [tokenizer(text, return_tensors="pt")["input_ids"] for text in texts])
    intact, _, at_mean = result.tests["loss"]
    assert at_mean == pytest.approx(wanted, abs=1e-4)
    assert abs(at_mean - intact) > 1e-3


def test_the_sink_rate_is_that_of_plain_hugging_face_with_and_without_the_massive_values(planted):
    plain, model = planted
    result = mf.outliers.attention_sinks(model, TEXTS, threshold=0.13, max_tokens=24)

    @torch.no_grad()
    def to_first():
        patterns = [plain(ids[:, :24], output_attentions=True).attentions for ids in token_ids(model)]
        return torch.stack([torch.cat(own)[..., 0].mean(-1) for own in patterns])

    intact = to_first()
    with first_token_set(plain):
        without = to_first()
    assert 0 < result.rate < 1
    assert result.rate == pytest.approx(float((intact > 0.13).double().mean()))
    assert result.rate_without == pytest.approx(float((without > 0.13).double().mean()))
    for column, wanted in (("attention", intact), ("to_massive", intact), ("attention_without", without)):
        assert result.table[column].to_numpy() == pytest.approx(wanted.mean(0).flatten().numpy(), abs=1e-5)
    assert result.table["attention"][8] == pytest.approx(result.even, abs=1e-3)  # That head has no queries.


def with_learnt_sinks(logit, window=64):
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1}
    plain, tokenizer = tiny.plain("gpt_oss", sliding_window=window, **sizes)
    for block in plain.model.layers:
        block.self_attn.sinks.data[:] = logit
    return plain, mf.load(plain, tokenizer=tokenizer)


@pytest.mark.skipif(tiny.ON_VERSION_3, reason="TransformerLens 3 has no learnt sinks")
def test_a_learnt_sink_is_a_sink():
    plain, model = with_learnt_sinks(5.0)
    result = mf.outliers.attention_sinks(model, TEXTS, max_tokens=24)
    with torch.no_grad():
        patterns = [torch.cat(plain(ids[:, :24], output_attentions=True).attentions) for ids in token_ids(model)]
    assert result.rate == 1
    assert result.table["to_learnt"].tolist() == pytest.approx(
        (1 - torch.stack([own.sum(-1).mean(-1) for own in patterns]).mean(0)).flatten().tolist(), abs=1e-5
    )
    assert "learnt sink" in result.summary()
    assert "none" not in result.summary()
    assert mf.outliers.attention_sinks(with_learnt_sinks(0.0, window=2)[1], TEXTS).rate < 0.05


@pytest.mark.parametrize("window", [4, 12])
def test_under_a_sliding_window_only_the_queries_that_see_the_first_token_count(window):
    plain, tokenizer = tiny.plain("mistral", tokenizer=tiny.decoder_tokenizer(bos=True), sliding_window=window)
    for block in plain.model.layers:
        block.self_attn.q_proj.weight.data *= 0.1
    untrained = mf.outliers.attention_sinks(mf.load(plain, tokenizer=tokenizer), TEXTS)
    assert untrained.rate == 0
    assert untrained.even == pytest.approx(np.mean(1 / np.arange(1, window + 1)))

    # Every token has dimension 4, and only the first has dimension 3. They meet in head 0's slowest rotary pair.
    plain.model.embed_tokens.weight.data[:, 3:5] = torch.tensor([0.0, 1.0])
    plain.model.embed_tokens.weight.data[0, 3] = 1
    attention = plain.model.layers[0].self_attn
    attention.q_proj.weight.data[7, 4] = attention.k_proj.weight.data[7, 3] = 2
    table = mf.outliers.attention_sinks(mf.load(plain, tokenizer=tokenizer), TEXTS).table
    assert table["attention"][0] > 0.99
    assert table["sinks"].tolist() == [1] + [0] * 11


def test_padding_and_short_texts_do_not_reach_the_sink_rate():
    model = tiny.loaded("bert")
    with pytest.warns(mf.MechFourierWarning, match="1 texts of fewer than 16"):
        together = mf.outliers.attention_sinks(model, [*TEXTS, "The end."])
    alone = [mf.outliers.attention_sinks(model, [text]).table["attention"] for text in TEXTS]
    assert together.table["attention"].to_numpy() == pytest.approx(np.mean(alone, axis=0), abs=1e-6)
    with pytest.raises(mf.InputError, match="No text has 16 tokens"):
        mf.outliers.attention_sinks(model, ["The end."])


def test_a_planted_super_weight_is_found_and_no_weight_is_changed(planted):
    plain, model = planted
    before = copy.deepcopy(model.state_dict())
    result = mf.outliers.super_weights(model, TEXTS, candidates=3, **WHOLE)
    assert result.weights == [(1, 17, 5)]
    best, edited = result.table.iloc[0], copy.deepcopy(plain)
    edited.model.layers[1].mlp.down_proj.weight.data[17, 5] = 0
    assert best["loss"] == pytest.approx(plain_loss(edited, token_ids(model)), abs=1e-3)
    assert [best["q_value"] <= 0.05, best["share"], best["weight"]] == pytest.approx([True, 1, 3], abs=1e-3)
    counts = result.draws.query("entry == '[17, 5]'")["control"].value_counts().to_dict()
    assert counts == {"random entries": 19, "largest entries": 19, "real": 1}
    assert result.table["verdict"].tolist() == ["found", "untested", "untested"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert mf.evaluate(model, TEXTS).provenance["active"] == []


def test_without_controls_no_weight_is_confirmed(planted):
    result = mf.outliers.super_weights(planted[1], TEXTS, candidates=1, controls=0, **WHOLE)
    assert result.table["damage"][0] > 0.1
    assert result.weights == []
    assert "No controls were drawn" in result.summary()


def test_a_massive_value_that_nothing_reads_is_harmless_and_has_no_super_weight():
    plain, tokenizer = tiny.planted_super_weight()
    plain.model.layers[2].self_attn.o_proj.weight.data[9, 0] = 0
    plain.model.layers[2].self_attn.v_proj.weight.data[0] = 0
    model = mf.load(plain, tokenizer=tokenizer)
    assert "does not need them" in mf.outliers.massive_activations(model, TEXTS, **WHOLE).summary()
    result = mf.outliers.super_weights(model, TEXTS, candidates=1, **WHOLE)
    assert (result.table["column"][0], result.weights) == (5, [])


def test_a_weight_whose_removal_is_in_doubt_is_not_called_harmless(planted):
    result = mf.outliers.super_weights(planted[1], TEXTS[:1], candidates=1, floor=100, **WHOLE)
    assert "cannot tell" in result.summary()


def test_an_mlp_that_adds_next_to_nothing_is_not_the_writer_of_a_massive_value():
    plain, tokenizer = tiny.plain("llama", tie_word_embeddings=False)
    plain.model.embed_tokens.weight.data[tokenizer.convert_tokens_to_ids(["@", "#"]), [17, 20]] = 4000
    plain.model.layers[0].mlp.down_proj.weight.data[20] = -plain.model.layers[0].mlp.down_proj.weight.data[17]
    plain.model.embed_tokens.weight.data[tokenizer.convert_tokens_to_ids("@"), 20] = 4000
    result = mf.outliers.super_weights(mf.load(plain, tokenizer=tokenizer), ["@" + text for text in TEXTS], **WHOLE)
    assert "no MLP writes a massive activation" in result.summary()


def test_in_half_precision_a_removed_weight_leaves_no_rounding_error_of_the_massive_value():
    plain, tokenizer = tiny.planted_super_weight()
    plain.model.layers[1].mlp.down_proj.weight.data[17, 5] = 3.14  # So that the product is not exact in bf16.
    model, tokens = mf.load(plain, tokenizer=tokenizer, dtype="bfloat16"), torch.tensor([[0, 9, 12]])
    with mf.patched(model, mf.zero_weights([(1, 17, 5)])):
        _, cache = model.run_with_cache(tokens)
    assert cache["blocks.1.hook_resid_post"][0, 0, 17].abs() < 0.1


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2", "opt", "olmo2", "bert", "modernbert"])
def test_removing_weights_equals_zeroing_them_in_plain_hugging_face(family):
    plain, model = tiny.pair(family)
    edited, row, tokens = copy.deepcopy(plain), family_for(plain), torch.arange(7, 19).reshape(2, 6)
    matrix = find_module(edited.base_model, f"{row.blocks}.1.{row.mlp_proj}").weight.data
    entries, backend = [(4, 9), (4, 70), (30, 9)], backend_of(model)
    for entry in entries:
        (matrix.T if family == "gpt2" else matrix)[entry] = 0
    assert not torch.allclose(edited(tokens).logits, plain(tokens).logits, atol=1e-4)
    with mf.patched(model, mf.zero_weights((1, *entry) for entry in entries)):
        torch.testing.assert_close(model(tokens), edited(tokens).logits, atol=2e-5, rtol=1e-4)
    if hasattr(model, "original_model"):
        assert edited.get_submodule(backend.projection_name(1)).weight.data_ptr() == matrix.data_ptr()


def test_zero_weights_is_an_ordinary_intervention_with_a_control_of_its_own(planted):
    plain, model = planted
    edited, entries = copy.deepcopy(plain), [(1, 17, 5), (2, 0, 8)]
    for layer, row, column in entries:
        edited.model.layers[layer].mlp.down_proj.weight.data[row, column] = 0
    real = mf.sweep(model, TEXTS, {"pruned": mf.zero_weights(entries)}).table.iloc[1]
    assert real["loss"] == pytest.approx(plain_loss(edited, token_ids(model)), abs=1e-4)
    assert (real["control"], real["verdict"]) == ("random entries", "found")
    with mf.patched(model, mf.zero_weights(entries)), mf.Study(model).bare():
        torch.testing.assert_close(model(token_ids(model)[0]), plain(token_ids(model)[0]).logits, atol=1e-4, rtol=0)
    for bad, message in [
        ([], "one or more"),
        ((1, 17, 5), "one or more"),
        ([(1, 64, 0)], "0 to 63"),
        ([(0, -1, 0)], "from 0"),
    ]:
        with pytest.raises(mf.InputError, match=message), mf.patched(model, mf.zero_weights(bad)):
            pass


@pytest.mark.skipif(tiny.ON_VERSION_3, reason="a HookedTransformer computes its patterns whole")
@pytest.mark.parametrize("kind", ["planted", "window and learnt sinks", "our own hooks"])
def test_a_long_texts_patterns_come_in_stretches_and_give_the_same_sinks(kind, planted, monkeypatch):
    makers = {"planted": lambda: planted[1], "our own hooks": lambda: tiny.rehooked("llama")}
    model = makers.get(kind, lambda: with_learnt_sinks(1.0, window=10)[1])()
    whole, queries = mf.outliers.attention_sinks(model, TEXTS, threshold=0.13), []
    monkeypatch.setattr(stretches, "LONGEST_WHOLE", 15)
    monkeypatch.setattr(stretches, "_STRETCH", 2)
    usual = torch.einsum
    monkeypatch.setattr(
        torch, "einsum", lambda how, *x: queries.append(len(x[0]) * (how == "qhk,qk->qh")) or usual(how, *x)
    )
    pd.testing.assert_frame_equal(
        mf.outliers.attention_sinks(model, TEXTS, threshold=0.13).table, whole.table, atol=1e-5
    )
    assert 0 < max(queries) <= 11 * len(TEXTS)  # The first stretch is the longest: 11 queries by 11 keys is 2 by 64.


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_random_model_gives_none_throughout(family):
    model = tiny.loaded(family)
    massive, sinks = mf.outliers.massive_activations(model, TEXTS), mf.outliers.attention_sinks(model, TEXTS)
    weights = mf.outliers.super_weights(model, TEXTS)
    assert (massive.dims, sinks.rate, sinks.rate_without, weights.weights) == ([], 0, None, [])
    assert massive.table.empty
    assert all("none" in result.summary() for result in (massive, sinks, weights))
    with pytest.raises(mf.InputError, match="none to set to zero"):
        massive.zeroed()


def test_a_planted_patch_is_found_where_it_lies_and_a_random_model_has_none():
    plain, processor = tiny.vit()
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)) for _ in range(3)]
    assert mf.outliers.high_norm_patches(mf.load(plain, tokenizer=processor), images).table.empty
    plain.vit.embeddings.position_embeddings.data[0, 1 + 4 * 2 + 3, 7] = 5000
    model = mf.load(plain, tokenizer=processor)
    result = mf.outliers.high_norm_patches(model, images)
    assert result.table[["example", "row", "column"]].to_numpy().tolist() == [[image, 2, 3] for image in range(3)]
    assert np.array_equal(result.pictures[0], images[result.examples[0]])
    box = result.figure().data[1]
    assert (np.nanmin(box.x), np.nanmax(box.x), np.nanmin(box.y), np.nanmax(box.y)) == (11.5, 15.5, 7.5, 11.5)
    massive = mf.outliers.massive_activations(model, images, controls=0)
    assert (massive.dims, set(massive.table["position"])) == ([7], {12})
    assert mf.outliers.attention_sinks(model, images).even == pytest.approx(1 / 17)


@pytest.mark.parametrize(
    ("analysis", "options", "message"),
    [
        ("massive_activations", {"ratio": 1}, "at least 10"),
        ("massive_activations", {"size": float("nan")}, "at least 0"),
        ("massive_activations", {"controls": 10**9}, "too large"),
        ("attention_sinks", {"threshold": 30}, "between 0 and 1"),
        ("attention_sinks", {"max_tokens": 8}, "at least 16"),
        ("super_weights", {"candidates": 10**6}, "too large"),
        ("super_weights", {"floor": "high"}, "must be a number"),
        ("high_norm_patches", {}, "model of images"),
    ],
)
def test_bad_options_are_explained(analysis, options, message):
    with pytest.raises(mf.InputError, match=message):
        getattr(mf.outliers, analysis)(tiny.loaded("gpt2"), TEXTS, **options)


def test_activations_can_leave_out_the_massive_tokens(planted):
    for data in (TEXTS, tiny.problems(6)):
        every = mf.activations(planted[1], data, layers=0, positions="all")
        kept = mf.activations(planted[1], data, layers=0, positions="all", skip_massive=True)
        is_later = (every.index["position"] > 0).to_numpy(copy=True)
        assert kept.index.equals(every.index[is_later].reset_index(drop=True))
        assert torch.equal(kept["resid", 0], every["resid", 0][is_later])
    with pytest.raises(mf.InputError, match="lacks its massive tokens"):
        mf.sweep(planted[1], data, {"swap": mf.patch_from(kept, sites="resid", layers=0, positions="all")})


def test_statistics_over_tokens_can_leave_out_the_massive_tokens(planted):
    (plain, model), options = planted, {"controls": 0, "skip_massive": True}
    later = torch.cat([plain_stream(plain, ids)[:, 1:] for ids in token_ids(model)], dim=1)
    cosines = torch.cosine_similarity(later[2, :, None], later[2], dim=-1)
    wanted = float(cosines.sum() - cosines.trace()) / (len(cosines) * (len(cosines) - 1))
    assert mf.outliers.anisotropy(model, TEXTS, 17, **options).table["anisotropy"][3] == pytest.approx(wanted, abs=1e-5)
    assert mf.outliers.position_profile(model, TEXTS, 17, **options).table["position"].min() == 1
    # The only special token is the massive one, so with it gone the two kinds of row are the same.
    counts = mf.count_tokens(model, tiny.texts())
    for result in (
        mf.outliers.frequency_correlation(model, TEXTS, 17, counts, **options),
        mf.outliers.attention_correlation(model, TEXTS, 17, **options),
    ):
        with_special, without = (rows["pearson"].to_numpy() for _, rows in result.table.groupby("special_tokens"))
        assert with_special == pytest.approx(without, nan_ok=True)
        assert result.provenance["skip_massive"]
    name = "blocks.2.attn.qkv" if tiny.ON_VERSION_3 else "model.layers.2.self_attn.q_proj"
    inputs = plain.model.layers[2].input_layernorm(later[1]).abs().amax(0)
    torch.testing.assert_close(mf.outliers.channel_ranges(model, TEXTS, skip_massive=True).maxima[name], inputs)
    assert mf.outliers.channel_ranges(model, TEXTS).maxima[name][17] > 5 * inputs[17]


def test_a_correlation_with_frequency_that_one_massive_token_makes_is_seen_through():
    plain, tokenizer = tiny.plain("llama", tie_word_embeddings=False)
    plain.model.embed_tokens.weight.data[tokenizer.convert_tokens_to_ids("@"), 17] = 4000
    model, texts = mf.load(plain, tokenizer=tokenizer), ["@" + text for text in TEXTS]
    counts = mf.count_tokens(model, [*texts, "@" * 5000])
    result = mf.outliers.massive_dims(model, texts, counts, **WHOLE)
    row = result.table.set_index("dim").loc[17]
    assert (row["massive"], row["p_value"]) == (True, 0.05)
    assert row["pearson"] > 0.99
    assert abs(row["pearson_without"]) < 0.5
    wanted = mf.outliers.dim_damage(model, texts, 17, controls=0).table["damage"][1]
    assert row["damage"] == pytest.approx(wanted, abs=1e-5)
    with pytest.raises(mf.InputError, match="no massive activation"):
        mf.outliers.massive_dims(tiny.loaded("gpt2"), TEXTS)


def reference_texts(model, shared):
    """The first 64 tokens of the first eight long lines of WikiText-2's test split."""
    lines = (shared / "data/wikitext2/test.raw.txt").read_text(encoding="utf-8").splitlines()
    long = [line.strip() for line in lines if len(line) > 500][:8]
    rows = [model.tokenizer.encode(line)[:64] for line in long]
    return model.tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)


@pytest.mark.real
def test_gpt2_has_a_massive_value_that_it_does_not_need(shared):
    model = mf.load("openai-community/gpt2", device="cpu")
    result = mf.outliers.massive_activations(model, reference_texts(model, shared))
    assert (result.dims, set(result.table["position"]), set(result.table["layer"])) == ([447], {0}, set(range(2, 11)))
    assert result.tests["loss"][:2].tolist() == pytest.approx([4.390, 4.398], abs=0.005)
    assert "does not need them" in result.summary()


@pytest.mark.real
def test_flan_t5_needs_the_values_that_its_later_layers_write_again():
    model, texts = mf.load("google/flan-t5-small", device="cpu"), [text[:260] for text in mf.sample_texts()[:4]]
    result = mf.outliers.massive_activations(model, texts, controls=0)
    assert result.tests["damage"][1] == pytest.approx(0.79, abs=0.15)
    assert "the model needs" in result.summary()


@pytest.mark.real
def test_two_weights_of_smollm2_write_the_value_that_feeds_its_sinks(shared):
    model = mf.load("HuggingFaceTB/SmolLM2-135M", device="cpu")
    texts = reference_texts(model, shared)
    sinks = mf.outliers.attention_sinks(model, texts)
    assert [sinks.rate, sinks.rate_without] == pytest.approx([0.629, 0.402], abs=0.002)
    table = mf.outliers.super_weights(model, texts, candidates=2, controls=0).table
    assert table[["layer", "row", "column"]].to_numpy().tolist() == [[11, 507, 1229], [11, 507, 1487]]
    assert table["loss"].tolist() + table["share"].tolist() == pytest.approx([4.81, 4.03, 0.72, 0.28], abs=0.01)
