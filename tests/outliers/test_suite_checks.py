"""What the suite of outliers can know of a model beforehand is refused before the model runs."""

import pandas as pd
import pytest

import mechfourier as mf
from tests import tiny
from tests.outliers.test_quantized import tiny_images


def vit():
    plain, processor = tiny.vit()
    return mf.load(plain, tokenizer=processor)


def classifier():
    plain, tokenizer = tiny.plain("bert", "ForSequenceClassification")
    return mf.load(plain, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (lambda: tiny.loaded("mixtral"), "super_weights", "mixture of experts"),
        (lambda: tiny.loaded("gpt2"), "patches", "takes text"),
        (vit, "frequency", "takes image"),
        (vit, "predicted_tags", "takes image"),
        (classifier, "predicted_frequency", "classifier head"),
        (lambda: tiny.folded("gpt2"), "quantization", "folded"),
        (lambda: tiny.folded("gpt2"), "damage", "folded"),
    ],
)
def test_an_analysis_that_cannot_apply_is_refused_before_any_other_runs(make, name, message):
    model = make()

    def fail(x, hook):
        pytest.fail("The model ran.")

    data = tiny_images() if make is vit else tiny.texts(2)
    with mf.patched(model, ("blocks.0.hook_resid_post", fail)), pytest.raises(mf.InputError, match=message):
        mf.analyse_outliers(model, data, only=["massive", "sinks", name])


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_the_analyses_agree_where_the_logits_are_too_large_to_hold(monkeypatch, family):
    """Any real vocabulary is, and no tiny one."""

    def tables():
        only = ["outliers", "massive", "predicted_frequency"]
        with mf.options(progress=False):
            report = mf.analyse_outliers(tiny.loaded(family), tiny.texts(), dims=[3], only=only)
        return report["outliers"].table, report["massive"].layers, report["predicted_frequency"].table

    held = tables()
    monkeypatch.setattr("mechfourier.models.forward._MOST_LOGITS", 1)
    monkeypatch.setattr("mechfourier.engine.batch._FEWEST_LAZY_ROWS", 1)
    for in_parts, whole in zip(tables(), held, strict=True):
        pd.testing.assert_frame_equal(in_parts, whole, atol=1e-4, rtol=1e-3)
