"""Removals beside their controls."""

import numpy as np
import pytest
import torch
from scipy import stats

import mechfourier as mf
from mechfourier import outliers
from mechfourier.outliers.dimensions.trials import Removals
from mechfourier.outliers.dimensions.zeroing import drawn_dims, removal, removal_points
from mechfourier.study import Draws, Trial
from tests import tiny

SHORT = [text[:40] for text in tiny.texts(8)]


def planted(size, read_by):
    """A BERT with no head, whose dimension 17 has this size in layer 1, and is read this strongly by layer 2."""
    plain, tokenizer = tiny.planted_outlier("")
    attention = plain.encoder.layer[2].attention.self
    plain.encoder.layer[1].output.LayerNorm.bias.data[17] = size
    attention.query.weight.data[:, 17] = attention.key.weight.data[:, 17] = 0
    attention.value.weight.data[:, 17] *= read_by
    return mf.load(plain, tokenizer=tokenizer)


def test_a_small_dimension_that_is_relied_on_gets_the_smallest_p_against_both_controls():
    found = outliers.dim_damage(planted(0.25, read_by=50), SHORT, 17)
    assert found.table.loc[1, ["removed", "p_value", "verdict"]].tolist() == ["17", 0.05, "found"]
    assert found.draws["control"].value_counts().to_dict() == {"dims": 19, "push": 19, "real": 1}
    assert "removing 17 beats random dimensions and pushes" in found.summary()


def test_a_dimension_that_is_only_large_beats_random_dimensions_but_not_the_push():
    found = outliers.dim_damage(planted(30, read_by=0), SHORT, 17)
    assert found.table.loc[1, ["control", "p_value", "verdict"]].tolist() == ["push", 1, "not found"]
    assert found.draws.query("control == 'dims'")["damage"].max() < found.table["damage"][1]
    assert "removing 17 is not shown to beat random dimensions and pushes" in found.summary()
    assert [len(trace.x) for trace in found.figure().data] == [4, 4, 2]  # The first round decides.


def test_a_random_dimension_beats_its_controls_one_time_in_twenty():
    study, trials = mf.Study(tiny.loaded("gpt2"), SHORT[:2]), {}
    without = [removal([dim], removal_points(study.parts)) for dim in range(64)]
    for seed in range(256):
        others = [without[dim] for (dim,) in drawn_dims(study.parts, [seed % 64], 1, Draws(19, seed))]
        trials[seed] = Trial(without[seed % 64], lambda _, others=others: {"dims": others})
    p_values = study.weigh(trials, controls=19).table()["p_value"][1:]
    assert (p_values <= 0.05).mean() == pytest.approx(0.05, abs=0.02)
    assert p_values.mean() == pytest.approx(0.525, abs=0.02)


def test_a_push_moves_every_vector_as_far_as_the_removal_does():
    study, x = mf.Study(tiny.loaded("bert")), torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    points = removal_points(study.parts)
    for push in Removals(study, [3, 40], points).controls([40], Draws(3))["push"]:
        change = push.function(x, points[0]) - x
        torch.testing.assert_close(change.norm(dim=1), x[:, 40].abs())
        assert (change[:, 40].abs() < 0.6 * x[:, 40].abs()).all()


def test_the_row_random_uses_all_the_data_and_the_ranks_use_the_draws_examples():
    plain, tokenizer = tiny.plain("bert", "ForSequenceClassification")
    model = mf.load(plain, tokenizer=tokenizer)
    data = mf.data.Labelled([f"the {n % 40} {n // 40}" for n in range(128)], [n % 3 % 2 for n in range(128)])
    found = outliers.dim_damage(model, data, 3, controls=2)

    def loss(dims, rows):
        with mf.patched(model, mf.zero_dims(dims)):
            return mf.evaluate(model, data.take(rows)).loss

    drawn, every, even = drawn_dims(mf.Study(model).parts, [3], 1, Draws(2)), range(128), range(0, 128, 2)
    assert found.table["loss"].tolist() == pytest.approx([loss(own, every) for own in ([], 3, drawn[0])], abs=1e-6)
    wanted = np.array([loss(dims, even) for dims in (3, *drawn)]) - loss([], even)
    assert found.draws["damage"][:3].tolist() == pytest.approx(wanted, abs=1e-6)
    assert found.table["verdict"][1] != "found"


def test_the_interval_of_the_damage_is_paired():
    model, texts = tiny.loaded("gpt2"), [f"{n}+{n + 7}={n + 20}" for n in range(10, 15)]
    before = mf.evaluate(model, texts).table
    with mf.patched(model, mf.zero_dims(17)):
        after = mf.evaluate(model, texts).table
    row = outliers.dim_damage(model, texts, 17, controls=0).table
    assert after["scored"].nunique() == 1
    wanted = stats.ttest_rel(after["loss"], before["loss"]).confidence_interval()
    assert row.loc[1, ["damage_low", "damage_high"]].tolist() == pytest.approx(wanted, abs=1e-5)


def test_the_worst_layer_is_tested_on_the_half_that_did_not_choose_it():
    model = planted(0.25, read_by=50)
    found = outliers.layer_damage(model, SHORT, 17)
    held_out = [SHORT[row] for row in mf.Study(model, SHORT).split(share=0.5)[1].examples]
    with mf.patched(model, mf.zero_dims(17, layers=1)):
        on_all, on_half = mf.evaluate(model, SHORT).loss, mf.evaluate(model, held_out).loss
    assert found.table["damage"][1] == pytest.approx(on_all, rel=1e-5)
    assert found.tested.loc[0, ["layer", "damage", "p_value"]].tolist() == pytest.approx([1, on_half, 0.05], rel=1e-5)
    assert on_half != pytest.approx(on_all, rel=1e-4)
    assert found.draws["layer"].unique().tolist() == [1]
    assert outliers.layer_damage(model, SHORT, 17, controls=0).draws.empty


def test_one_masked_token_is_scored_but_gets_no_verdict():
    found, by_layer = (own(tiny.loaded("bert"), ["ferry"], 3) for own in (outliers.dim_damage, outliers.layer_damage))
    assert found.draws.empty
    assert by_layer.draws.empty
    assert found.table["verdict"][1] == "undecided"
    assert "too little data" in by_layer.notes[0]


@pytest.mark.parametrize("pooling", ["mean", "first", "last"])
def test_a_sentence_encoder_is_scored_by_its_similarities(pooling, tmp_path):
    plain, tokenizer = tiny.plain("bert", "")
    for part in (plain, tokenizer):
        part.save_pretrained(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    key = {"mean": "pooling_mode_mean_tokens", "first": "pooling_mode_cls_token", "last": "pooling_mode_lasttoken"}[
        pooling
    ]
    (tmp_path / "1_Pooling/config.json").write_text(f'{{"pooling_mode_max_tokens": false, "{key}": true}}')
    model, dims = mf.load(tmp_path), list(range(8))

    def cosines():
        states = [plain(**tokenizer(text, return_tensors="pt"))[0][0].detach().double() for text in SHORT]
        pooled = torch.stack(
            [own.mean(0) if pooling == "mean" else own[0 if pooling == "first" else -1] for own in states]
        )
        return torch.cosine_similarity(pooled[:, None], pooled, dim=2)[~torch.eye(8, dtype=torch.bool)].view(8, 7)

    before = cosines()
    for block in plain.encoder.layer:
        block.output.LayerNorm.weight.data[dims] = block.output.LayerNorm.bias.data[dims] = 0
    wanted = 1 - stats.pearsonr(before, cosines(), axis=1).statistic.mean()
    found = outliers.dim_damage(model, SHORT, dims, controls=0)
    assert (found.provenance["objective"], found.provenance["pooling"]) == ("similarity", pooling)
    assert found.table["damage"].iloc[-1] == pytest.approx(wanted, rel=1e-2)
    assert outliers.dim_damage(model, SHORT, 3, controls=0, pooling=None).provenance["objective"] == "distance"
    with pytest.raises(mf.InputError, match="equally similar"):
        outliers.dim_damage(model, SHORT[:1] * 4, 3, controls=0)


def test_a_half_precision_sentence_encoder_is_ranked_by_its_similarities_too():
    plain, tokenizer = tiny.plain("bert", "")
    model = mf.load(plain, tokenizer=tokenizer, dtype="bfloat16")
    texts = [f"{text[:20]} {row}" for row, text in enumerate(tiny.texts(8) * 16)]  # More than the draws are scored on.
    found = outliers.dim_damage(model, texts, range(8), pooling="mean", controls=1, test_each=False)
    on_half = outliers.dim_damage(model, texts[::2], range(8), pooling="mean", controls=1, test_each=False)
    assert found.draws["damage"].tolist() == pytest.approx(on_half.draws["damage"].tolist(), rel=0.1)


@pytest.mark.parametrize(
    ("analysis", "options", "message"),
    [
        (outliers.dim_damage, {"controls": 10**6}, "too large"),
        (outliers.dim_damage, {"dims": range(10**9)}, "too many"),
        (outliers.dim_damage, {"methods": ["zero", "median"]}, "not known"),
        (outliers.dim_damage, {"pooling": "mean"}, "no head"),
        (outliers.layer_damage, {"controls": 10**6}, "too large"),
        (outliers.attention_correlation, {"controls": 10**6}, "too large"),
        (outliers.position_profile, {"positions": 10**9}, "too large"),
        (outliers.position_profile, {"positions": 0}, "at least 1"),
        (outliers.dim_damage, {"layers": 1, "norms": "embed_ln"}, "no effect"),
    ],
)
def test_a_wrong_option_is_refused(analysis, options, message):
    with pytest.raises(mf.InputError, match=message):
        analysis(tiny.loaded("bert"), SHORT, **{"dims": 3} | options)
