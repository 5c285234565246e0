"""`quantization_damage`, on a planted outlier and on models without one."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch

import mechfourier as mf
from tests import tiny
from tests.outliers.test_quantized import CALIBRATION, block_linears, tiny_images
from tests.pretend_gpus import PretendGpus

QUICK = {"candidates": 2, "max_spared": 1, "controls": 1}
WIDE = ["model.layers.2.mlp.down_proj", "model.layers.1.mlp.down_proj"]


@pytest.fixture(scope="module")
def planted():
    """A model with one huge neuron in each of two MLPs, and texts that it wrote itself, so that any error costs."""
    plain, tokenizer = tiny.plain("llama")
    with torch.no_grad():
        plain.lm_head.weight *= 10
        for name in WIDE:
            mlp = plain.get_submodule(name.removesuffix(".down_proj"))
            mlp.down_proj.weight *= 4
            mlp.up_proj.weight[5] *= 1000
            mlp.down_proj.weight[:, 5] /= 1000
        starts = torch.arange(1, 17)[:, None]
        # Signs, since those are the same tokens once they are decoded and read again.
        signs = set(tokenizer.convert_tokens_to_ids(list("!#$%&()*+,-./:;<=>?@[]^_{|}~")))
        others = [token for token in range(len(tokenizer)) if token not in signs]
        plain.lm_head.weight[others] = 0
        written = plain.generate(starts, max_new_tokens=20, suppress_tokens=others, pad_token_id=0)
    return mf.load(plain, tokenizer=tokenizer), tokenizer.batch_decode(written)


@pytest.fixture(scope="module")
def found(planted):
    model, texts = planted
    with mf.options(progress=False):
        return mf.outliers.quantization_damage(model, texts[:8], held_out=texts[8:], candidates=4)


def test_planted_outliers_are_found_spared_and_beat_random_layers(found):
    assert set(found.spared) == set(WIDE) == set(found.overview()["module"][:2])
    assert set(found.table.nlargest(2, "screen")["module"]) == set(WIDE)
    assert found.p_value == 0.05
    assert (found.draws["control"] == "as many random layers").sum() == 19
    removed = found.repairs.set_index("repair")["removed"]
    assert min(removed[["spare the chosen layers", "keep_channels=8", "inputs=None"]]) > 0.9
    assert found.summary().startswith("Keep 2 of the 21 linear layers in full precision")
    assert len(found.figures()) == 3


def test_every_number_is_what_the_intervention_gives(planted, found):
    model, texts = planted

    def loss(data, **options):
        with mf.patched(model, mf.quantized(**{"inputs": "tensor", "calibration": texts[:8]} | options)):
            return mf.evaluate(model, data).loss

    uneven = found.table.nlargest(2, "unevenness")["module"]
    options = [{}, {"keep": found.spared}, {"keep": uneven}, {"rotate": True}, {"smooth": True}, {"keep_channels": 8}]
    options += [{"inputs": "token"}, {"inputs": None}]
    assert found.repairs["loss"].tolist() == pytest.approx([loss(texts[8:], **own) for own in options], abs=1e-4)
    assert found.loss == pytest.approx(mf.evaluate(model, texts[8:]).loss)
    worst = found.overview().iloc[0]
    assert worst.damage == pytest.approx(
        loss(texts[:8], only=worst.module) - mf.evaluate(model, texts[:8]).loss, abs=1e-4
    )
    assert found.steps["loss"][1] == pytest.approx(loss(texts[:8], keep=found.spared[0]), abs=1e-4)


def test_the_screen_is_the_sum_of_each_tokens_squared_product():
    plain, model = tiny.pair("gpt2")
    texts, layers, wanted = CALIBRATION, block_linears(plain), {}
    for text in texts:
        seen, tokens = {}, torch.tensor([model.tokenizer.encode(text)])
        hooks = [
            m.register_forward_hook(lambda m, a, y, seen=seen: seen.update({m: (a[0], y)})) for m in layers.values()
        ]
        loss = plain(tokens, labels=tokens).loss * (tokens.shape[1] - 1)
        for hook in hooks:
            hook.remove()
        gradients = torch.autograd.grad(loss, [seen[module][1] for module in layers.values()])
        for (name, module), gradient in zip(layers.items(), gradients, strict=True):
            steps = module.weight.abs().amax(0) / 7
            error = seen[module][0] @ ((module.weight / steps).round() * steps - module.weight)
            wanted[name] = wanted.get(name, 0) + (error * gradient).sum(-1).square().sum().item()
    with torch.inference_mode():
        found = mf.outliers.quantization_damage(model, texts, bits=4, inputs=None, held_out=["Put together"], **QUICK)
    shares = {name: value / sum(wanted.values()) for name, value in wanted.items()}
    assert dict(zip(found.table["module"], found.table["screen"], strict=True)) == pytest.approx(shares, rel=1e-3)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_model_without_outliers_needs_no_repair():
    found = mf.outliers.quantization_damage(tiny.loaded("gpt2"), tiny.texts(8), inputs="token", candidates=2)
    assert found.summary().startswith("No repair is needed.")
    assert found.spared == []
    assert math.isnan(found.p_value)
    assert (found.provenance["choosing_pieces"], found.provenance["held_out_pieces"]) == (4, 4)
    assert len(found.figures()) == 2


def test_the_budget_decides_how_many_are_spared_and_a_missed_one_is_said(planted, found):
    model, texts = planted

    def run(**options):
        return mf.outliers.quantization_damage(model, texts[:8], held_out=texts[8:], **QUICK | options)

    assert run(budget=2.1 * found.steps["damage"][1], max_spared=5).spared == found.spared[:1]
    assert "meets the budget where the chosen list does not" in run().summary()
    assert run(bits=2).summary().startswith("No one repair meets the budget")
    assert not set(run(keep=WIDE[0]).table["module"]) & {WIDE[0]}


def test_damage_that_may_be_chance_gets_no_advice(found):
    unsure = replace(found, repairs=found.repairs.assign(damage_low=-0.1))
    assert unsure.summary().startswith("It would take more data")


@pytest.mark.parametrize("head", ["ForImageClassification", ""])
def test_without_labels_the_screen_still_follows_the_damage(head):
    plain, processor = tiny.vit(head)
    model = mf.load(plain, tokenizer=processor)
    table = mf.outliers.quantization_damage(model, tiny_images(), bits=4, **QUICK | {"candidates": None}).table
    assert table["screen"].corr(table["damage"], method="spearman") > 0.5


def test_results_on_a_gpu_are_those_on_the_cpu():
    def tables(device):
        model = mf.load(tiny.plain("gpt2")[0], tokenizer=tiny.decoder_tokenizer(), device=device)
        found = mf.outliers.quantization_damage(model, CALIBRATION[:2], bits=3, **QUICK)
        return found.table, found.repairs

    with nullcontext() if torch.cuda.is_available() else PretendGpus():
        on_gpu = tables("cuda")
    for pair in zip(on_gpu, tables("cpu"), strict=True):
        pd.testing.assert_frame_equal(*pair, rtol=0.05, atol=1e-3)


def test_texts_that_are_held_out_neither_choose_nor_calibrate():
    run = partial(mf.outliers.quantization_damage, tiny.loaded("gpt2"), held_out=CALIBRATION[:1], bits=3, **QUICK)
    overlapping = run(CALIBRATION[:2], calibration=CALIBRATION[::2])
    pd.testing.assert_frame_equal(overlapping.repairs, run(CALIBRATION[1:2], calibration=CALIBRATION[2:]).repairs)
    with pytest.raises(mf.InputError, match="also held out"):
        run(CALIBRATION[:1])


def test_the_screen_never_holds_the_logits_of_a_whole_batch(monkeypatch):
    model, rounding, rows = tiny.loaded("gemma2"), mf.quantized(bits=4), []
    study = mf.Study(model, CALIBRATION)
    whole = rounding.screen(study)
    monkeypatch.setattr("mechfourier.models.forward._MOST_LOGITS", 1)
    monkeypatch.setattr("mechfourier.engine.logits._MOST_AT_ONCE", 5 * study.parts.n_logits)
    head = study.parts.unembedding
    monkeypatch.setitem(vars(head), "forward", lambda x, usual=head.forward: rows.append(x.shape[1]) or usual(x))
    assert rounding.screen(study) == pytest.approx(whole, rel=1e-3)
    assert max(rows) <= 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "above 0"),
        ({"budget": "10%"}, "above 0"),
        ({"max_spared": -1}, "at least 0"),
        ({"candidates": 10**9}, "limit"),
        ({"keep": "transformer"}, "nothing is left"),
        ({}, "Give more, or pass held_out="),
    ],
)
def test_bad_options_name_their_remedy(options, message):
    with pytest.raises(mf.InputError, match=message):
        mf.outliers.quantization_damage(tiny.loaded("gpt2"), ["Put together"], **options)


def test_it_is_refused_on_a_model_that_is_rounded_already():
    model = tiny.loaded("gpt2")
    with mf.patched(model, mf.quantized()), pytest.raises(mf.InputError, match="outside the block"):
        mf.outliers.quantization_damage(model, CALIBRATION)
