"""What the suite of outliers can know of a model beforehand is refused before the model runs."""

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
