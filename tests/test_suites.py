"""An option of a suite reaches its analyses, or is refused."""

import pandas as pd
import pytest

import mechfourier as mf
from tests import tiny
from tests.fourier.planted import with_few_draws


@pytest.fixture(scope="module")
def planted():
    return tiny.planted_periods([2, 5, 8, 40], noise=0.05)


@pytest.fixture(scope="module")
def bert():
    return tiny.loaded("bert")


@with_few_draws
def test_beside_the_papers_lens_the_interventions_keep_to_the_exact_convention(planted):
    only = ["lens", "causal_map", "steering"]
    paper, exact = (mf.analyse_fourier(*planted, only=only, convention=name) for name in ("paper", "exact"))
    assert paper["lens"].provenance["convention"] == "paper"
    assert paper["steering"].provenance["periods"] == [2, 5, 8, 40]
    for name in only[1:]:
        pd.testing.assert_frame_equal(paper[name].table, exact[name].table)
        assert "only the exact convention" in paper[name].notes[-1]
        assert paper[name].notes[:-1] == exact[name].notes


@with_few_draws
def test_the_fourier_options_reach_every_analysis_that_records_them(planted):
    from mechfourier.suites.fourier import ANALYSES

    model, problems = planted
    only = [name for name, analysis in ANALYSES.items() if "numbers" in analysis.takes]
    only = [name for name in only if name != "circuit" and "accounts" not in name]  # These problems are no sums.
    options = {"convention": "paper", "numbers": 30, "seed": 5}
    report = mf.analyse_fourier(model, problems[1:30:2], validation=problems[:30:2], only=only, **options)
    facts = {name: result.provenance for name, result in report.items()}
    assert {tuple(made["numbers"]) for made in facts.values() if "numbers" in made} == {(0, 29)}
    del facts["score"]  # It draws nothing from problems, and records no seed.
    seeded = [made for name, made in facts.items() if "controls" in made or "seed" in ANALYSES[name].takes]
    assert {made["seed"] for made in seeded} == {5}
    for name, made in facts.items():
        is_noted = any("only the exact convention" in note for note in report[name].notes)
        assert made.get("convention", "paper") == "paper" or is_noted, name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": ["lens", "lenz"]}, "'lenz' is not known"),
        ({"only": []}, "empty"),
        ({"only": ["causal_map", "steering"], "convention": "paper"}, "no effect on causal_map, steering"),
        ({"only": "probes", "numbers": 20}, "no effect on probes"),
    ],
)
def test_a_wrong_fourier_option_is_refused_before_the_model_is_looked_at(options, message):
    with pytest.raises(mf.InputError, match=message):
        mf.analyse_fourier(None, tiny.problems(), **options)


def test_the_papers_convention_is_refused_for_digits():
    model, tokenizer = tiny.plain("gpt2", tokenizer=tiny.decoder_tokenizer(numbers=10, spaced=0))
    with pytest.raises(mf.InputError, match="digit by digit"):
        mf.analyse_fourier(mf.load(model, tokenizer=tokenizer), tiny.problems(), only="lens", convention="paper")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (["text"], {"only": "damag"}, "'damag' is not known"),
        (["text"], {"only": "outliers", "dims": [3]}, "no effect on outliers"),
        (["text"], {"only": "damage", "counts": {"a": 1}}, "no effect on damage"),
        (["text"], {"only": "weights", "sample": 8}, "no effect on weights"),
        (None, {"only": "damage"}, "needs data"),
        (None, {"dims": [3]}, "needs data"),
        (None, {"counts": {"a": 1}}, "needs data"),
        (None, {"sample": 8}, "needs data"),
        (None, {"max_tokens": 8}, "needs data"),
    ],
)
def test_a_wrong_outlier_option_is_refused_before_the_model_is_looked_at(data, options, message):
    with pytest.raises(mf.InputError, match=message):
        mf.analyse_outliers(None, data, **options)


def test_options_for_text_are_refused_for_images():
    from PIL import Image

    model, processor = tiny.vit()
    images = [Image.new("RGB", (16, 16), (60 * shade, 0, 0)) for shade in range(4)]
    with pytest.raises(mf.InputError, match="for text"):
        mf.analyse_outliers(mf.load(model, tokenizer=processor), images, only="channels", max_tokens=8)


def test_every_dimension_that_is_given_is_followed_by_layer(bert):
    options = {"sample": 4, "max_tokens": 16, "seed": 2}
    report = mf.analyse_outliers(bert, tiny.texts(), dims=[3, 9, 11], only="layer_damage", **options)
    wanted = mf.outliers.layer_damage(bert, tiny.texts(), [3, 9, 11], **options)
    pd.testing.assert_frame_equal(report["layer_damage"].table, wanted.table)


def test_an_analysis_asked_for_alone_does_not_wait_for_the_search_for_outliers(bert):
    too_few_to_search = tiny.texts(1)
    assert list(mf.analyse_outliers(bert, too_few_to_search, only="channels")) == ["channels"]


def test_a_whole_report_opens_with_what_to_do_about_a_planted_super_weight():
    plain, tokenizer = tiny.planted_super_weight()
    report = mf.analyse_outliers(mf.load(plain, tokenizer=tokenizer), mf.sample_texts()[:4], sample=6, max_tokens=32)
    assert list(report)[:6] == ["verdict", "outliers", "massive", "sinks", "super_weights", "quantization"]
    assert "massive_dims" in report
    advice = report["verdict"].summary()
    assert "Never prune or clip [17, 5] of model.layers.1.mlp.down_proj." in advice
    assert "keep their values in dimension 17" in advice
    assert "bundled" in report["verdict"].notes[0]


def test_a_deep_model_gets_the_slow_analyses_only_on_request(bert, monkeypatch):
    from mechfourier.suites import outliers

    monkeypatch.setattr(outliers, "_DEEP", 2)
    monkeypatch.setattr(outliers, "ANALYSES", {name: outliers.ANALYSES[name] for name in ("outliers", *outliers._SLOW)})
    report = mf.analyse_outliers(bert, tiny.texts(), sample=16, max_tokens=32)
    assert list(report) == ["verdict", "outliers"]
    assert all("Ask for it" in report.skipped[name] for name in outliers._SLOW)


def test_without_data_only_the_weights_are_examined_and_only_a_language_gets_our_texts(bert):
    from mechfourier.suites.outliers import own_texts

    assert not mf.analyse_outliers(bert)["outliers"].confirmed
    assert own_texts(bert) == mf.sample_texts()[:16]
    model, processor = tiny.vit()
    assert own_texts(mf.load(model, tokenizer=processor)) is None


@pytest.mark.skipif(tiny.ON_VERSION_3, reason="a HookedTransformer's experts are refused")
def test_the_routers_of_a_mixture_stay_out_of_the_reports_quantisation():
    report = mf.analyse_outliers(tiny.loaded("mixtral"), tiny.texts(2), only="quantization", sample=2)
    assert {name.split(".")[-2] for name in report["quantization"].table["module"]} == {"self_attn", "experts"}
    assert "were not rounded" in report["quantization"].notes[-1]
