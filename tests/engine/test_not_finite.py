"""No verdict from NaN."""

import math

import pytest
import torch

import mechfourier as mf
from tests import tiny


def broken(family, head=None):
    plain, tokenizer = tiny.plain(family, head)
    model = mf.load(plain, tokenizer=tokenizer)
    weights = [
        w for name, w in model.named_parameters() if "blocks.1." in name or ".layer.1." in name or ".layers.1." in name
    ]
    next(weight for weight in reversed(weights) if weight.ndim == 2).data[0, 0] = math.nan
    return model


@pytest.mark.parametrize(
    "analysis",
    [
        lambda: mf.find_outliers(broken("bert"), tiny.texts()),
        lambda: mf.evaluate(broken("bert", "ForSequenceClassification"), mf.data.Labelled(["a", "b"], [0, 0])),
        lambda: mf.evaluate(broken("llama"), tiny.problems()),
        lambda: mf.fourier_lens(broken("llama"), tiny.problems()),
        lambda: mf.outliers.anisotropy(broken("llama"), tiny.texts(2), [3]),
    ],
)
def test_a_nan_weight_is_named_by_its_layer(analysis):
    with pytest.raises(mf.InputError, match=r"not finite .*first in layer 1\b"):
        analysis()


def test_an_overflow_in_half_precision_says_what_to_do():
    plain, tokenizer = tiny.plain("llama")
    model = mf.load(plain, tokenizer=tokenizer, dtype="float16")
    grow = mf.Intervention(lambda x: x * 1e7, sites="mlp", layers=2, positions="all")
    with mf.patched(model, grow), pytest.raises(mf.InputError, match=r"layer 2\. In fp16.*float32"):
        mf.evaluate(model, tiny.texts(1))


def test_the_condition_that_fails_is_named():
    conditions = {
        "fine": mf.Intervention(torch.neg),
        "root": mf.Intervention(torch.sqrt, layers=1),
        "also": mf.high_pass(),
    }
    with pytest.raises(mf.InputError, match=r"condition 'root'.*layer 1"):
        mf.sweep(tiny.loaded("gpt2"), tiny.problems(), conditions, controls=0)


def test_a_token_that_a_hook_rules_out_is_no_error():
    model = tiny.loaded("gpt2")
    with mf.patched(model, ("unembed.hook_out", lambda x, hook: x.index_fill(-1, torch.tensor([1]), -math.inf))):
        assert math.isfinite(mf.evaluate(model, tiny.problems()).loss)
