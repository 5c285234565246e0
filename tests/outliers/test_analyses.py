"""Each streamed statistic against its all-at-once computation on plain Hugging Face."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

import mechfourier as mf
from mechfourier import outliers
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


def test_counts_for_other_tokens_are_reported(whole):
    with pytest.warns(mf.MechFourierWarning, match="of the tokens have a count"):
        found = outliers.frequency_correlation(*whole["arguments"], mf.data.Counts({"the": 9, "and": 4}))
    assert 0.05 < found.coverage < 0.3
    with pytest.raises(mf.InputError, match="another tokenizer"):
        outliers.frequency_correlation(*whole["arguments"], mf.data.Counts({"zebra": 1}))


def test_attention_correlation(whole, any_batch_size):
    found = outliers.attention_correlation(*whole["arguments"], controls=1)
    for row in [*found.table.itertuples(), *found.by_layer.itertuples()]:
        kept, received = whole["ordinary"] | row.special_tokens, whole["received"][row.layer]
        attention = received[row.head] if hasattr(row, "head") else received.mean(0)
        wanted = stats.pearsonr(np.abs(whole["hidden"][row.layer + 1, kept, row.dim]), attention[kept])[0]
        assert row.pearson == pytest.approx(wanted, abs=1e-4)


def test_a_decoders_token_receives_attention_only_from_those_that_can_see_it():
    (plain, model), text = tiny.pair("gpt2"), tiny.texts(1)[0]
    output = plain(torch.tensor([model.tokenizer.encode(text)]), output_attentions=True, output_hidden_states=True)
    pattern, sizes = output.attentions[1][0].mean(0).detach(), output.hidden_states[2][0, :, 3].abs().detach()
    received = [float(pattern[key:, key].mean()) for key in range(len(pattern))]
    found = outliers.attention_correlation(model, [text], 3, controls=0).by_layer.query("layer == 1 and special_tokens")
    assert found["pearson"].item() == pytest.approx(stats.pearsonr(sizes, received)[0], abs=1e-4)


def test_attention_maps(whole):
    (plain, model), text = tiny.pair("bert"), "The ferry leaves at seven."
    found = outliers.attention_maps(model, text, DIMS, layer=2)
    wanted = plain(**model.tokenizer(text, return_tensors="pt"), output_attentions=True).attentions[2][0]
    torch.testing.assert_close(found.patterns[0], wanted.detach())
    assert not torch.allclose(found.patterns[1], wanted, atol=1e-4)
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


@pytest.mark.both_versions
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
    assert (table["damage_low"] <= table["damage"]).all()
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


def test_spacy_tags_a_word_by_its_sentence():
    try:
        tagger = outliers.spacy_tagger()
    except mf.MechFourierError as error:
        need(False, str(error))
    assert [tagger(text)[2][2] for text in ("They will book a room.", "I read books every day.")] == ["VERB", "NOUN"]
    for family in ("bert", "gpt2"):
        table = outliers.prediction_tags(tiny.loaded(family), tiny.texts(4), DIMS, controls=0).table
        assert table.groupby("removed")["share"].sum().to_numpy() == pytest.approx(1)
        assert {"NOUN", "PROPN", "VERB", "NUM"} & set(table["tag"])


def test_a_model_without_the_needed_head_is_refused(whole):
    plain, tokenizer = tiny.plain("bert", "")
    with pytest.raises(mf.InputError, match="has no head"):
        outliers.prediction_frequency(mf.load(plain, tokenizer=tokenizer), tiny.texts(), DIMS, whole["counts"])
