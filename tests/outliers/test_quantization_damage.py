"""`quantization_damage`, on planted outliers and on models without any."""

import itertools
import json
import math
import re
import zipfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

import mechfourier as mf
from mechfourier.data import Labelled
from mechfourier.interventions import screen
from mechfourier.outliers import quantization_damage
from mechfourier.outliers.quantization import measures
from mechfourier.outliers.quantization.recipes import Menu
from tests import pages, tiny
from tests.outliers.test_quantized import CALIBRATION, block_linears, tiny_images
from tests.pretend_gpus import PretendGpus

QUICK = {"candidates": 0, "controls": 0}
WIDE = ["model.layers.2.mlp.down_proj", "model.layers.1.mlp.down_proj"]


def written_by(plain, tokenizer, count):
    """Texts that a model wrote itself, so that it beats chance. They are of signs, which decode to the same tokens."""
    signs = tokenizer.convert_tokens_to_ids(list("!#$%&()*+,-./:;<=>?@[]^_{|}~"))
    others = [token for token in range(len(tokenizer)) if token not in signs]
    with torch.no_grad():
        plain.lm_head.weight *= 10
        plain.lm_head.weight[others] = 0
    starts = torch.tensor([[*tokenizer.encode(""), *pair] for pair in itertools.product(signs, repeat=2)][::7][:count])
    written = plain.generate(starts, max_new_tokens=12, suppress_tokens=others, pad_token_id=1)
    return tokenizer.batch_decode(written, skip_special_tokens=True)


@pytest.fixture(scope="module")
def planted():
    """A model with one huge neuron in each of two MLPs, and its own texts."""
    plain, tokenizer = tiny.plain("llama", tie_word_embeddings=False)
    with torch.no_grad():
        for name in WIDE:
            mlp = plain.get_submodule(name.removesuffix(".down_proj"))
            mlp.down_proj.weight *= 4
            mlp.up_proj.weight[5] *= 1000
            mlp.down_proj.weight[:, 5] /= 1000
    texts = written_by(plain, tokenizer, 112)
    return mf.load(plain, tokenizer=tokenizer), texts


@pytest.fixture(scope="module")
def run(planted):
    model, texts = planted
    return partial(quantization_damage, model, texts[:16], held_out=texts[16:32], **QUICK)


@pytest.fixture(scope="module")
def found(run):
    with mf.options(progress=False):
        return run(candidates=4, controls=None)


@pytest.fixture(scope="module")
def sized(run):
    pytest.importorskip("gguf")
    with mf.options(progress=False):
        return run(mean_bits=5, controls=3)


def test_planted_outliers_are_spared_and_that_beats_random_recipes(found):
    assert set(found.spared) == set(WIDE) == set(found.overview()["module"][:2])
    assert {name for name, format in found.recipe.items() if format is None} == set(WIDE)
    assert (found.advised, found.verdict, found.p_value) == ("the recipe", "found", 0.05)
    assert found.advice().startswith("Of the 21 linear layers, put 19 in int8 and 2 in full precision")
    assert found.repairs.set_index("repair").at["the recipe", "damage_high"] <= found.budget == 0.05
    assert len(found.figures()) == 2


def test_every_number_is_what_the_intervention_gives(planted, found, sized):
    model, texts = planted

    def measured(data, metric="kl", **options):
        with mf.patched(model, mf.quantized(**options)):
            return mf.evaluate(model, data, metric=metric).metric

    rivals = {"all int8": {}, "smooth=True": {"smooth": True, "calibration": texts[:16]}}
    rivals |= {"inputs=None": {"inputs": None}, "the recipe": {"keep": found.spared}}
    for result, repairs in [(found, rivals), (sized, {"the recipe": {"format": sized.recipe}})]:
        for name, options in repairs.items():
            row = result.repairs.set_index("repair").loc[name]
            assert row["damage"] == pytest.approx(measured(texts[16:32], **options), rel=0.02)
            assert row["agreement"] == pytest.approx(measured(texts[16:32], "agreement", **options), abs=0.01)
    worst = found.overview().iloc[0]
    assert worst.damage == pytest.approx(measured(texts[:16], only=worst.module), rel=0.02)


def test_a_recipe_has_the_size_that_was_asked_for_and_beats_its_rivals(sized):
    bits = sized.table["format"].map({"Q4_0": 4.5, "Q5_0": 5.5, "Q8_0": 8.5})
    repairs = sized.repairs.set_index("repair")
    assert 4.95 < (bits * sized.table["weights"]).sum() / sized.table["weights"].sum() <= 5
    assert repairs.at["the recipe", "mean_bits"] == pytest.approx(
        bits @ sized.table["weights"] / sized.table["weights"].sum()
    )
    assert sized.advised == "the recipe" == repairs["damage"][repairs["mean_bits"] <= 5].idxmin()
    assert {"all Q4_0", "all Q8_0", "rule of thumb with Q5_0", "rule of thumb with Q8_0"} < set(repairs.index)
    assert "which it is not shown to beat" in sized.summary()  # Three draws cannot show it.


def test_a_saved_result_exports_with_no_model(found, sized, tmp_path):
    pytest.importorskip("compressed_tensors")
    assert mf.load_result(sized.save(tmp_path / "sized")).export() == sized.export("llama.cpp")
    assert sized.export().startswith("llama-quantize --tensor-type")
    config = json.loads(json.dumps(mf.load_result(found.save(tmp_path / "found")).export()))
    assert set(config["ignore"]) == {"lm_head", *WIDE}


def test_layers_that_vllm_fuses_share_a_format_unless_told_otherwise(run):
    pytest.importorskip("compressed_tensors")

    def is_tied(recipe):
        fused = [("self_attn.q", "self_attn.k"), ("self_attn.q", "self_attn.v"), ("mlp.gate", "mlp.up")]
        return all(recipe[name] == recipe[name.replace(*pair)] for name in recipe for pair in fused)

    options = {"formats": ["W4A16_G32", "W8A16_G32"], "mean_bits": 5.5}
    assert is_tied(run(**options).recipe)
    assert not is_tied(run(**options, tied=False).recipe)


def test_a_repair_that_costs_no_bits_comes_before_sparing():
    plain, tokenizer = tiny.planted_super_weight()
    texts = written_by(plain, tokenizer, 32)
    found = quantization_damage(mf.load(plain, tokenizer=tokenizer), texts, inputs="tensor", **QUICK)
    assert found.repairs.set_index("repair").at["the recipe", "damage_high"] < found.budget
    assert (found.advised, found.spared) == ("inputs='token'", [])
    assert found.summary().startswith("Give each token's input its own scale")


def test_the_budget_and_max_spared_decide_how_many_are_spared(run, found):
    whole = found.repairs["damage"][0]
    assert run(budget=3 * whole).advice().startswith("No repair is needed")
    assert len(run(budget=found.repairs.set_index("repair").at["the recipe", "damage"] / 2).spared) > 2
    missed = run(max_spared=1, inputs="tensor", budget=1e-6)
    assert (missed.advised, len(missed.spared)) == ("", 1)
    with pytest.raises(mf.InputError, match="scored with"):
        missed.export()
    assert WIDE[0] not in run(keep=WIDE[0]).recipe


def test_more_data_is_used_only_while_the_advice_is_open(planted, found):
    model, texts = planted
    run = partial(quantization_damage, model, texts[:16], held_out=texts[16:], max_spared=0, **QUICK)
    clear = run(budget=100)
    close = run(budget=1.01 * clear.repairs["damage"][0])
    assert clear.provenance["held_out_pieces"] == 16 < close.provenance["held_out_pieces"]
    held_out = mf.Study(model, texts[16:], sample=512, max_tokens=128).at_most(close.provenance["held_out_pieces"])
    once = held_out.sweep({"int8": mf.quantized()}, metric="kl")
    first_look, later_look = once.table.iloc[1], close.repairs.iloc[0]
    assert later_look["damage"] == pytest.approx(first_look["metric"], rel=0.02)
    assert later_look["damage_high"] - later_look["damage"] > 1.1 * (first_look["metric_high"] - first_look["metric"])


def test_no_advice_from_little_data_from_a_model_at_chance_or_under_the_floor(planted):
    model, texts = planted
    cases = {
        "too little data": quantization_damage(model, texts[:2], **QUICK),
        "not shown to beat chance": quantization_damage(tiny.loaded("llama"), tiny.texts(16), bits=3, **QUICK),
        "under 0.01": quantization_damage(model, texts[:32], formats="int12", inputs=None, mean_bits=13, **QUICK),
    }
    for reason, found in cases.items():
        assert found.advised == ""
        assert found.summary().startswith("No advice") and reason in found.advice()
        assert mf.outliers.advice.outlier_verdict({"quantization": found}, {}, []).table["advice"][0] == ""


def test_a_reports_opening_is_its_sections_advice(found):
    verdict = mf.outliers.advice.outlier_verdict({"quantization": found}, {}, [])
    assert verdict.summary() == found.advice()
    assert found.summary().startswith(verdict.summary())


def test_a_report_opens_with_an_overflow_in_fp16_even_where_no_value_is_massive():
    plain, tokenizer = tiny.plain("llama")
    plain.model.layers[1].mlp.up_proj.weight.data[5] *= 1e5
    plain.model.layers[1].mlp.down_proj.weight.data[:, 5] = 0
    massive = mf.outliers.massive_activations(mf.load(plain, tokenizer=tokenizer), tiny.texts(2))
    verdict = mf.outliers.advice.outlier_verdict({"massive": massive}, {}, [])
    assert verdict.summary() == "Run it in bf16 or fp32, since it overflows in fp16."
    assert verdict.table["finding"].tolist() == [massive.in_fp16(), "None."]


def test_the_layers_that_write_and_cancel_a_massive_value_are_named_with_their_channels():
    plain, tokenizer = tiny.planted_super_weight(row=17, column=5)
    second = plain.model.layers[2].mlp
    with torch.no_grad():  # Layer 2's neuron 7 reads the massive value, and takes most of it away again.
        for matrix in (second.gate_proj, second.up_proj):
            matrix.weight[7] = 0
            matrix.weight[7, 17] = 5
        second.down_proj.weight[:, 7] = 0
        second.down_proj.weight[17, 7] = 1
        states = []
        with second.register_forward_hook(lambda *call: states.append(call[2][0, 0, 17])):
            massive = plain(torch.tensor([[0]]), output_hidden_states=True).hidden_states[2][0, 0, 17]
        second.down_proj.weight[17, 7] = -0.9 * massive / states[0]
    model = mf.load(plain, tokenizer=tokenizer)
    found = quantization_damage(model, tiny.texts(16), inputs="tensor", max_spared=0, candidates=3)
    roles = found.table.set_index("module")["role"]
    assert roles["model.layers.1.mlp.down_proj"] == "writes massive dimension 17"
    assert roles["model.layers.2.mlp.down_proj"] == "cancels massive dimension 17"
    assert [found.channels[f"model.layers.{layer}.mlp.down_proj"] for layer in (1, 2)] == [[5], [7]]
    rounded, exact = found.cause.iloc[0], found.cause.iloc[1]
    assert exact["verdict"] == "found"
    assert exact["damage"] < 0.1 * rounded["damage"] < 0.2 * exact["control_damage"]
    assert re.search("2 (write or cancel|cancel or write) massive dimension 17", found.summary())


def test_a_classifier_is_judged_by_its_flipped_predictions():
    plain, tokenizer = tiny.plain("bert", "ForSequenceClassification", num_labels=3)
    texts = tiny.texts(12)
    with torch.no_grad():  # So that the classes are close.
        plain.classifier.bias -= plain(**tokenizer(texts, padding=True, return_tensors="pt")).logits.mean(0)
    model = mf.load(plain, tokenizer=tokenizer)
    data = Labelled(texts[6:], [0, 1, 2] * 2)
    found = quantization_damage(model, Labelled(texts[:6], data.labels), held_out=data, bits=2, max_spared=0, **QUICK)
    before = mf.evaluate(model, data).predictions
    with mf.patched(model, mf.quantized(bits=2)):
        after = mf.evaluate(model, data).predictions
    assert found.repairs["agreement"][0] == sum(map(int.__eq__, before, after)) / 6 < 1
    assert "of the predictions change" in found.summary()


def test_a_layer_that_reads_an_outlier_dimension_is_named(monkeypatch):
    monkeypatch.setitem(measures._MEASURES, "masked-LM", measures.Measure("KL divergence", floor=0))
    plain, tokenizer = tiny.planted_outlier("ForMaskedLM", dim=17, layer=1)
    plain.bert.encoder.layer[2].attention.self.value.weight.data *= 4
    reader = "bert.encoder.layer.2.attention.self.value"
    options = {
        "bits": 2,
        "input_bits": 2,
        "dims": 17,
        "keep": ["output", "intermediate"],
        "max_spared": 0,
        "controls": 0,
    }
    found = quantization_damage(mf.load(plain, tokenizer=tokenizer), tiny.texts(), **options)
    assert found.table.set_index("module")["role"][reader] == "reads outlier dimension 17"
    assert found.channels[reader] == [17]


def test_a_sentence_encoder_is_judged_by_its_similarities(monkeypatch):
    monkeypatch.setattr("mechfourier.outliers.dimensions.yardstick._saved_pooling", lambda _: "mean")
    plain, tokenizer = tiny.plain("bert", "")
    model, texts = mf.load(plain, tokenizer=tokenizer), mf.sample_texts()[:12]
    texts = [text[:40] for text in texts]

    def cosines():
        states = torch.stack(
            [mf.activations(model, [text], layers=2, positions="all")["resid", 2].mean(0) for text in texts[6:]]
        )
        every = torch.cosine_similarity(states[:, None], states, dim=-1).double()
        return every[~torch.eye(6, dtype=torch.bool)].view(6, 5)

    before = cosines()
    with mf.patched(model, mf.quantized(bits=3, inputs=None)):
        lost = [1 - torch.corrcoef(torch.stack(pair))[0, 1] for pair in zip(before, cosines(), strict=True)]
    found = quantization_damage(model, texts[:6], held_out=texts[6:], bits=3, inputs=None, max_spared=0, **QUICK)
    assert found.repairs["damage"][0] == pytest.approx(float(sum(lost)) / 6, rel=0.02)


def menu_of(count=4):
    names = [f"layers.{layer}.{name}" for layer in range(count) for name in ("q_proj", "v_proj", "down_proj")]
    layers = pd.DataFrame({"layer": [int(name.split(".")[1]) for name in names], "weights": 10, "group": names}, names)
    return Menu(layers, pd.DataFrame({"small": 40.0, "middle": 50.0, "large": 80.0}, names))


def test_each_greedy_recipe_is_the_best_of_its_size():
    menu = menu_of(2)
    scores = pd.DataFrame(
        torch.rand(6, 3, generator=torch.Generator().manual_seed(0)).pow(3).sort(descending=True)[0].numpy()
    )
    scores = scores.set_axis(menu.bits.index).set_axis(menu.bits.columns, axis=1)
    every = torch.cartesian_prod(*[torch.arange(3)] * 6)
    sizes, totals = (torch.tensor(own.to_numpy())[torch.arange(6), every].sum(1) for own in (menu.bits, scores))
    recipes = menu.greedy(scores, None, None)
    assert len(recipes) > 6
    for recipe in recipes:
        best = totals[sizes <= 60 * menu.mean_bits(recipe) + 1e-6].min()
        assert sum(scores.at[name, own] for name, own in recipe.items()) == pytest.approx(float(best))


def test_the_rule_of_thumb_goes_inwards_and_random_recipes_differ_but_have_the_same_size():
    menu = menu_of()
    rule = menu.rule_of_thumb("large", 5.4)
    raised = {f"layers.{layer}.{name}" for layer in (0, 3) for name in ("v_proj", "down_proj")}
    assert {name for name, own in rule.items() if own == "large"} == raised
    drawn = menu.at_random(rule, 19, seed=0)
    assert len({str(own) for own in [rule, *drawn]}) == 20
    assert all(0 <= menu.mean_bits(rule) - menu.mean_bits(own) < 0.1 for own in drawn)
    assert drawn[:4] == menu.at_random(rule, 4, seed=0)


def test_the_screen_is_the_sum_of_each_tokens_squared_product_on_the_models_own_samples():
    plain, model = tiny.pair("gpt2")
    texts, layers, wanted = CALIBRATION, block_linears(plain), {}
    for row, text in enumerate(texts):
        seen, tokens = {}, torch.tensor([model.tokenizer.encode(text)])
        hooks = [
            m.register_forward_hook(lambda m, a, y, seen=seen: seen.update({m: (a[0], y)})) for m in layers.values()
        ]
        logits = plain(tokens).logits[0, :-1]
        for hook in hooks:
            hook.remove()
        quantiles = torch.rand(len(logits), 1, generator=torch.Generator().manual_seed(row))
        labels = (logits.softmax(-1).cumsum(-1) < quantiles).sum(-1)
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        gradients = torch.autograd.grad(loss, [seen[module][1] for module in layers.values()])
        for (name, module), gradient in zip(layers.items(), gradients, strict=True):
            steps = module.weight.abs().amax(0) / 7
            error = seen[module][0] @ ((module.weight / steps).round() * steps - module.weight)
            wanted[name] = wanted.get(name, 0) + (error * gradient).sum(-1).square().sum().item()
    with torch.inference_mode():
        scores = screen(mf.Study(model, texts), {bits: mf.quantized(bits=bits, inputs=None) for bits in (8, 4)})
    assert scores[4].to_dict() == pytest.approx(wanted, rel=1e-3)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("head", ["ForImageClassification", ""])
def test_without_labels_the_screen_still_follows_the_damage(head):
    plain, processor = tiny.vit(head)
    model = mf.load(plain, tokenizer=processor)
    table = quantization_damage(model, tiny_images(), bits=4, max_spared=0, candidates=None, controls=0).table
    assert table["screen"].corr(table["damage"], method="spearman") > 0.5


def test_the_screen_never_holds_the_logits_of_a_whole_batch(monkeypatch):
    model, roundings, rows = tiny.loaded("gemma2"), {"int4": mf.quantized(bits=4)}, []
    study = mf.Study(model, CALIBRATION)
    whole = screen(study, roundings)
    monkeypatch.setattr("mechfourier.models.forward._MOST_LOGITS", 1)
    monkeypatch.setattr("mechfourier.engine.logits._MOST_AT_ONCE", 0)
    monkeypatch.setattr("mechfourier.engine.logits._ENOUGH_ROWS", 5)
    head = study.parts.unembedding
    monkeypatch.setitem(vars(head), "forward", lambda x, usual=head.forward: rows.append(x.shape[1]) or usual(x))
    pd.testing.assert_frame_equal(screen(study, roundings), whole, rtol=1e-3)
    assert max(rows) <= 5


def test_each_matrix_is_rounded_once_for_each_format(run):
    shapes = []

    def halves(weight):
        shapes.append(weight.shape)
        return (weight * 64).round() / 64

    halves.bits = 4
    assert run(formats=halves, mean_bits=6, controls=2).spared
    assert sum(96 in shape for shape in shapes) == 9
    assert len(shapes) == 21 or tiny.ON_VERSION_3  # There, attention's matrices are put together anew for each pass.


def test_results_on_a_gpu_are_those_on_the_cpu():
    def tables(device):
        model = mf.load(tiny.plain("gpt2")[0], tokenizer=tiny.decoder_tokenizer(), device=device)
        found = quantization_damage(model, CALIBRATION[:2], bits=3, mean_bits=5, candidates=2, controls=1)
        return found.table, found.repairs

    with nullcontext() if torch.cuda.is_available() else PretendGpus():
        on_gpu = tables("cuda")
    for pair in zip(on_gpu, tables("cpu"), strict=True):
        pd.testing.assert_frame_equal(*pair, rtol=0.05, atol=1e-3)


def test_texts_that_are_held_out_neither_choose_nor_calibrate():
    options = {"held_out": CALIBRATION[:1], "bits": 3, "inputs": "tensor", "max_spared": 1}
    run = partial(quantization_damage, tiny.loaded("gpt2"), **options, **QUICK)
    overlapping = run(CALIBRATION[:2], calibration=CALIBRATION[::2])
    pd.testing.assert_frame_equal(overlapping.repairs, run(CALIBRATION[1:2], calibration=CALIBRATION[2:]).repairs)
    with pytest.raises(mf.InputError, match="also held out"):
        run(CALIBRATION[:1])


def test_a_file_that_was_judged_by_the_loss_says_so_and_gives_no_advice(tmp_path):
    archive = zipfile.ZipFile(Path(__file__).parents[1] / "results-format-1-late.zip")
    old = mf.load_result(archive.extract("QuantizationDamage-2.safetensors", tmp_path))
    assert old.summary().startswith("No advice: this file was judged by the loss")
    assert "the held-out rise in loss is -0.047 (-0.11 to 0.018)." in old.summary()
    assert old.figure().layout.xaxis.title.text == "held-out rise in loss"
    with pytest.raises(mf.InputError, match="run it again"):
        old.export("llama.cpp")


@pytest.mark.real
def test_five_bits_of_smollm2_cost_under_half_of_the_rule_of_thumbs_and_its_massive_value_is_why():
    found = pages.names_after(pages.ROOT / "docs/quantization.md")["found"]
    damage, roles = found.repairs.set_index("repair")["damage"], found.table.set_index("module")["role"]
    assert found.advised == "the recipe"
    assert 2 * damage["the recipe"] < damage.filter(like="rule of thumb").min()
    assert roles["model.layers.11.mlp.down_proj"] == "writes massive dimension 507"
    assert roles["model.layers.28.mlp.down_proj"] == "cancels massive dimension 507"
    assert found.channels["model.layers.11.mlp.down_proj"] == [1229, 1487]  # The columns of its super weights.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "above 0"),
        ({"mean_bits": "5"}, "above 0"),
        ({"mean_bits": math.nan}, "above 0"),
        ({"mean_bits": 5, "budget": 0.1}, "not both"),
        ({"mean_bits": 4, "bits": 4}, "too few"),
        ({"formats": [None]}, "names no format"),
        ({"formats": "Q4_K"}, "Choose from"),
        ({"formats": torch.round}, "Set the function's .bits"),
        ({"max_spared": -1}, "at least 0"),
        ({"candidates": 10**9}, "limit"),
        ({"dims": 999}, "dims"),
        ({"keep": "transformer"}, "nothing is left"),
        ({}, "Give more, or pass held_out="),
    ],
)
def test_bad_options_name_their_remedy(options, message):
    with pytest.raises(mf.InputError, match=message):
        quantization_damage(tiny.loaded("gpt2"), ["Put together"], **options)


def test_it_is_refused_on_a_model_that_is_rounded_already():
    model = tiny.loaded("gpt2")
    with mf.patched(model, mf.quantized()), pytest.raises(mf.InputError, match="outside the block"):
        quantization_damage(model, CALIBRATION)
