"""Each streamed statistic against its all-at-once computation on plain Hugging Face."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import mechfourier as mf
from mechfourier import outliers
from mechfourier.outliers.causes import frequency
from mechfourier.outliers.causes.tracking import strongest
from tests import tiny
from tests.conftest import need

DIMS = [3, 40]


@pytest.fixture(params=[1, 5])
def any_batch_size(request):
    with mf.options(batch_size=request.param):
        yield


@pytest.fixture(scope="module")
def whole():
    """The model, its texts and counts; and every token's id, position, hidden states and attention received."""
    (plain, model), texts = tiny.pair("bert"), tiny.texts(9)
    rows = [model.tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]
    with torch.no_grad():
        runs = [plain(ids, output_hidden_states=True, output_attentions=True) for ids in rows]
    ids = torch.cat(rows, 1)[0]
    return {
        "arguments": (model, texts, DIMS),
        "counts": mf.count_tokens(model, texts),
        "count": torch.bincount(ids)[ids].numpy(),
        "words": model.tokenizer.convert_ids_to_tokens(ids),
        "ordinary": (ids > 4).numpy(),
        "position": np.concatenate([np.arange(row.shape[1]) for row in rows]),
        "hidden": torch.cat([torch.cat(run.hidden_states) for run in runs], 1).double().numpy(),
        "received": torch.cat([torch.cat(run.attentions).mean(2) for run in runs], 2).numpy(),
    }


def test_frequency_correlation(whole, any_batch_size):
    found = outliers.frequency_correlation(*whole["arguments"], whole["counts"], controls=2)
    assert (found.coverage, len(found.table)) == (1, 4 * 4 * 2)
    for row in found.table.itertuples():
        kept = whole["ordinary"] | row.special_tokens
        pair = np.abs(whole["hidden"][row.layer + 1, kept, row.dim]), whole["count"][kept]
        assert (row.pearson, row.spearman) == pytest.approx(
            (stats.pearsonr(*pair)[0], stats.spearmanr(*pair)[0]), abs=2e-4
        )


def test_beyond_some_tokens_only_spearman_is_of_a_part_of_them(whole, monkeypatch):
    model, texts, _ = whole["arguments"]
    exact, on_half = (
        outliers.frequency_correlation(model, own, 3, whole["counts"]).table for own in (texts, texts[::2])
    )
    monkeypatch.setattr(frequency, "_MOST_RANKED", len(whole["count"]) - 1)
    found = outliers.frequency_correlation(model, texts, 3, whole["counts"]).table
    assert found["pearson"].tolist() == pytest.approx(exact["pearson"].tolist())
    assert found["spearman"].tolist() == pytest.approx(on_half["spearman"].tolist(), abs=1e-4)


def test_counts_for_other_tokens_are_reported(whole):
    with pytest.warns(mf.MechFourierWarning, match="of the tokens have a count"):
        found = outliers.frequency_correlation(*whole["arguments"], mf.data.Counts({"the": 9, "and": 4}))
    assert found.coverage == pytest.approx(np.isin(whole["words"], ["the", "and"])[whole["ordinary"]].mean())
    with pytest.raises(mf.InputError, match="another tokenizer"):
        outliers.frequency_correlation(*whole["arguments"], mf.data.Counts({"zebra": 1}))


def test_attention_correlation(whole, any_batch_size):
    found = outliers.attention_correlation(*whole["arguments"], controls=1)
    for row in [*found.table.itertuples(), *found.by_layer.itertuples()]:
        kept, received = whole["ordinary"] | row.special_tokens, whole["received"][row.layer]
        attention = received[row.head] if hasattr(row, "head") else received.mean(0)
        wanted = stats.pearsonr(np.abs(whole["hidden"][row.layer + 1, kept, row.dim]), attention[kept])[0]
        assert row.pearson == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "back", "ahead"),
    [("gpt2", {}, 999, 0), ("mistral", {"sliding_window": 6}, 5, 0), ("modernbert", {}, 8, 8)],
)
def test_a_token_receives_attention_only_from_those_that_can_see_it(family, settings, back, ahead):
    (plain, tokenizer), texts = tiny.plain(family, **settings), tiny.texts(3)
    model, sizes, received = mf.load(plain, tokenizer=tokenizer), [], []
    for text in texts:
        output = plain(torch.tensor([tokenizer.encode(text)]), output_attentions=True, output_hidden_states=True)
        pattern = output.attentions[1][0].mean(0).detach()
        sizes += output.hidden_states[2][0, :, 3].abs().tolist()
        received += [float(pattern[max(0, key - ahead) : key + back + 1, key].mean()) for key in range(len(pattern))]
    found = outliers.attention_correlation(model, texts, 3, controls=0).by_layer.query("layer == 1 and special_tokens")
    assert found["pearson"].item() == pytest.approx(stats.pearsonr(sizes, received)[0], abs=1e-4)


def test_attention_maps(whole):
    (plain, model), text = tiny.pair("bert"), "The ferry leaves at seven."
    found = outliers.attention_maps(model, text, DIMS, layer=2, controls=19)
    wanted = plain(**model.tokenizer(text, return_tensors="pt"), output_attentions=True).attentions[2][0]
    torch.testing.assert_close(found.patterns[0], wanted.detach())
    with mf.patched(model, mf.zero_dims(DIMS)):
        without = outliers.attention_maps(model, text, DIMS, layer=2, controls=0).patterns[0]
    assert not torch.allclose(without, wanted, atol=1e-4)
    torch.testing.assert_close(found.patterns[1], without)
    bars = found.draws.set_index("control")["strongest_bar"]
    assert bars["real"] == pytest.approx(without.mean(1).amax(1).mean().item())
    assert found.p_values == {kind: (1 + (bars[kind] <= bars["real"] + 1e-6).sum()) / 20 for kind in ("dims", "push")}
    assert found.table["on_special"][0] == pytest.approx(wanted[0][:, [0, -1]].sum(1).mean().item())


def test_anisotropy(whole, any_batch_size):
    def mean_cosine(states):
        units = states / np.linalg.norm(states, axis=1, keepdims=True)
        products = units[:, None] * units[None]
        return products[~np.eye(len(units), dtype=bool)].mean(0)

    found = outliers.anisotropy(*whole["arguments"])
    for row, states in zip(found.table.itertuples(), whole["hidden"], strict=True):
        parts = mean_cosine(states)
        wanted = parts.sum(), parts[DIMS].sum() / parts.sum(), mean_cosine(np.delete(states, DIMS, 1)).sum()
        assert (row.anisotropy, row.share, row.without_dims) == pytest.approx(wanted, abs=1e-5)


def test_a_planted_cause_gets_the_smallest_p():
    plain, tokenizer = tiny.plain("gpt2")
    counts = torch.arange(len(tokenizer)) % 50 + 1
    plain.transformer.wte.weight.data[:, 9] = 0.1 * counts
    plain.transformer.wpe.weight.data[:, 9] = 1
    model, texts = mf.load(plain, tokenizer=tokenizer), tiny.texts(6)
    counted = mf.data.Counts({token: int(counts[i]) for token, i in tokenizer.get_vocab().items()})
    for analysis in (outliers.frequency_correlation, outliers.frequency_geometry):
        found = analysis(model, texts, 9, counted)
        assert found.overview()["p_value"].iloc[0] == 0.05
        assert "dimension 9 beats chance" in found.summary()
        beside_another = analysis(model, texts, [9, 3], counted).overview()
        assert beside_another[["p_value", "verdict"]].iloc[0].tolist() == [0.025, "found"]
    assert outliers.anisotropy(model, texts, 9).p_value == 0.05
    assert outliers.position_profile(model, texts, 9).embeddings["p_value"][0] == 1 / 64


def test_choosing_the_strongest_layer_does_not_flatter_the_p_value():
    rng, runs = np.random.default_rng(0), 200
    table = pd.DataFrame({"dim": np.repeat(range(20), 13)}).assign(random=lambda rows: rows["dim"] > 0)
    p_values = [strongest(table.assign(r=rng.normal(size=260)), "r")["p_value"].item() for _ in range(runs)]
    assert stats.binomtest(sum(p <= 0.05 for p in p_values), runs, 0.05).pvalue > 0.05
    assert np.mean(p_values) == pytest.approx(0.525, abs=0.05)


@pytest.mark.parametrize(
    "analysis",
    [
        lambda model, counts: outliers.frequency_correlation(model, ["the"], 3, counts),
        lambda model, counts: outliers.frequency_geometry(model, ["the"], 3, counts),
        lambda model, counts: outliers.prediction_frequency(model, ["the"], 3, counts),
        lambda model, _: outliers.prediction_tags(model, ["the"], 3, tagger=lambda text: []),
        lambda model, _: outliers.attention_correlation(model, ["the"], 3),
        lambda model, _: outliers.attention_maps(model, "the", 3),
        lambda model, _: outliers.anisotropy(model, ["the"], 3),
        lambda model, _: outliers.position_profile(model, ["the"], 3),
    ],
)
def test_one_token_gives_no_finding(whole, analysis):
    with pytest.raises(mf.InputError, match=r"too little|too short"):
        analysis(tiny.loaded("bert"), whole["counts"])


@pytest.mark.parametrize(
    "analysis",
    [
        outliers.frequency_correlation,
        outliers.frequency_geometry,
        outliers.attention_correlation,
        outliers.anisotropy,
        outliers.position_profile,
    ],
)
def test_skipping_every_token_as_massive_is_refused_by_name(analysis):
    plain, tokenizer = tiny.plain("gpt2")
    plain.transformer.wpe.weight.data[:, 7] = 5000
    model, texts = mf.load(plain, tokenizer=tokenizer), tiny.texts(2)
    counts = [mf.count_tokens(model, texts)] if "frequency" in analysis.__name__ else []
    with pytest.raises(mf.InputError, match="skip_massive=True leaves"):
        analysis(model, texts, 3, *counts, skip_massive=True)


def test_what_does_not_vary_has_no_correlation(whole):
    model, texts, _ = whole["arguments"]
    with pytest.raises(mf.InputError, match="same count"):
        outliers.frequency_correlation(model, ["the " * 20], 3, whole["counts"])
    with mf.patched(model, mf.zero_dims(3, norms=["embed_ln", "ln2"])):
        results = [
            outliers.frequency_correlation(model, texts, 3, whole["counts"]),
            outliers.attention_correlation(model, texts, 3),
        ]
    for found in results:
        assert "undefined for dimension 3, which never varies" in found.summary()
        assert found.overview()["p_value"].isna().all()


def test_rare_against_frequent_tokens(whole, any_batch_size):
    found = outliers.frequency_geometry(*whole["arguments"], whole["counts"])
    rare = whole["hidden"][:, whole["ordinary"] & (whole["count"] <= found.provenance["rare_up_to"])].mean(1)
    frequent = whole["hidden"][:, whole["ordinary"] & (whole["count"] >= found.provenance["frequent_from"])].mean(1)
    gaps, rows = (rare - frequent) ** 2, found.table.query("dim == 40")
    assert rows["rare"].to_numpy() == pytest.approx(rare[:, 40], abs=1e-5)
    assert rows["share"].to_numpy() == pytest.approx(gaps[:, 40] / gaps.sum(1), abs=1e-5)


def test_positions(whole, any_batch_size):
    found = outliers.position_profile(*whole["arguments"], positions=100)
    wanted = [np.abs(whole["hidden"][2, whole["position"] == p, 3]).mean() for p in range(whole["position"].max() + 1)]
    assert found.table.query("layer == 1 and dim == 3")["magnitude"].tolist() == pytest.approx(wanted, abs=1e-5)
    learnt = tiny.pair("bert")[0].bert.embeddings.position_embeddings.weight[:, 3]
    assert found.embeddings["size"][0] == pytest.approx(learnt.square().mean().sqrt().item())


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_channel_ranges(family, any_batch_size):
    (plain, model), texts, seen = tiny.pair(family), tiny.texts(9), []
    name = "transformer.h.1.mlp.c_proj" if family == "gpt2" else "bert.encoder.layer.1.output.dense"
    with plain.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0][0].detach())):
        for text in texts:
            plain(torch.tensor([model.tokenizer.encode(text, add_special_tokens=family == "bert")]))
    maxima = outliers.channel_ranges(model, texts).maxima
    torch.testing.assert_close(maxima.get(name, maxima.get("blocks.1.mlp.out")), torch.cat(seen).abs().amax(0))
    assert len(maxima) >= 3 * 4 + 1
    with mf.options(fast=False):
        torch.testing.assert_close(maxima, outliers.channel_ranges(model, texts).maxima)


def test_damage_rows_are_the_interventions_one_by_one(whole, any_batch_size):
    model, texts, _ = whole["arguments"]
    table = outliers.dim_damage(model, texts, DIMS, methods=["zero", "mean", "clamp"], controls=0).table
    table = table.set_index(["method", "removed"])
    for key, edit in ((("zero", "40"), mf.zero_dims(40)), (("mean", "together"), outliers.mean_dims(DIMS, texts))):
        with mf.patched(model, edit):
            assert table.loc[key, "loss"] == pytest.approx(mf.evaluate(model, texts).loss, abs=1e-5)
    assert table["damage"].to_numpy() == pytest.approx(table["loss"].to_numpy() - table["loss"].iloc[0])


def test_predicted_frequency_and_a_tagger_of_ones_own(whole, any_batch_size):
    model, texts, _ = whole["arguments"]
    counts = mf.data.Counts({token: 1 + 37 * i for token, i in model.tokenizer.get_vocab().items()})
    with mf.patched(model, mf.zero_dims(DIMS)):
        predicted = np.concatenate(mf.evaluate(model, texts).predictions)
    found, logs = outliers.prediction_frequency(*whole["arguments"], counts, controls=1), np.log10(1 + 37 * predicted)
    means = found.means.set_index("removed")
    assert means.loc["together", "log10_count"] == pytest.approx(logs.mean())
    assert means.loc["together", "shift"] == pytest.approx(logs.mean() - means.loc["none", "log10_count"])
    assert means.loc["together", "shift_low"] < means.loc["together", "shift"] < means.loc["together", "shift_high"]
    assert found.draws["shift"][0] == pytest.approx(means.loc["together", "shift"])
    shares = found.table.query("removed == 'together' and share > 0").set_index("log10_count")["share"].to_dict()
    assert shares == pytest.approx({level: n / len(logs) for level, n in Counter(logs.astype(int)).items()})

    def last_letters(text):
        assert len(text) > 60  # The whole text, not the token alone.
        return [(place, place + 1, letter) for place, letter in enumerate(text)]

    tags = outliers.prediction_tags(*whole["arguments"], tagger=last_letters, controls=1).table.query(
        "removed == 'together' and share > 0"
    )
    wanted = Counter(
        token[-1] if "[" not in token[:-1] else "no word" for token in model.tokenizer.convert_ids_to_tokens(predicted)
    )
    assert tags.set_index("tag")["share"].to_dict() == pytest.approx({tag: n / len(logs) for tag, n in wanted.items()})


@pytest.mark.real
def test_spacy_tags_a_word_by_its_sentence():
    try:
        tagger = outliers.spacy_tagger()
    except mf.MechFourierError as error:
        need(False, str(error))
    assert [tagger(text)[2][2] for text in ("They will book a room.", "I read books every day.")] == ["VERB", "NOUN"]
    for family in ("bert", "gpt2"):
        table = outliers.prediction_tags(tiny.loaded(family), tiny.texts(4), DIMS, controls=0).table
        assert {"NOUN", "PROPN", "VERB", "NUM"} & set(table["tag"])


def test_problems_are_refused_where_texts_are_needed():
    with pytest.raises(mf.InputError, match="prompts as texts"):
        outliers.prediction_tags(tiny.loaded("gpt2"), tiny.problems(), 3, tagger=lambda text: [])
    with pytest.raises(mf.InputError, match="prompts as texts"):
        mf.find_outliers(tiny.loaded("gpt2"), tiny.problems())


def test_a_model_without_the_needed_head_is_refused(whole):
    plain, tokenizer = tiny.plain("bert", "")
    with pytest.raises(mf.InputError, match="has no head"):
        outliers.prediction_frequency(mf.load(plain, tokenizer=tokenizer), tiny.texts(), DIMS, whole["counts"])


@pytest.mark.parametrize("option", ["numbers", "control_examples"])
def test_an_option_that_reading_does_not_use_is_refused(option):
    with pytest.raises(TypeError, match=option):
        mf.outliers.anisotropy(tiny.loaded("bert"), tiny.texts(4), 3, **{option: 64})
