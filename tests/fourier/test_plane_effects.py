"""The causal story from fitted planes, and the report that tells it unasked."""

import json
import operator
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

import mechfourier as mf
from mechfourier import fourier
from mechfourier.cli.main import app
from mechfourier.fourier.hidden.planes.experiment import Change, Experiment
from tests import planted_adder, tiny
from tests.planted_adder import PERIODS, digit_adder

TASK = planted_adder.task()
TRAIN, TEST = TASK.train[:300].at_digit(0), TASK.test.at_digit(0)


@pytest.fixture(scope="module")
def report():
    only = ["planes", "plane_effects", "period_effects", "plane_writers", "lens_agreement", "tens_plane_effects"]
    return mf.analyse_fourier(digit_adder(), TASK.test, validation=TASK.validation, train=TASK.train[:400], only=only)


def test_the_sum_is_used_and_the_planted_difference_is_only_readable(report):
    effects = report["plane_effects"]
    verdicts = effects.table.groupby("quantity")["verdict"].agg(list)
    assert verdicts["answer"] == ["not readable", "used", "moves, no controls"]
    assert verdicts["a - b"] == ["not readable", "readable, not used", "readable, not used"]
    used = effects.table.iloc[1]
    assert (effects.used_from, used.moved, used.p_value, used.removal_p_value) == (1, 1, 0.05, 0.05)
    assert used.control_moved < 0.05
    assert "the decoy (a - b) are readable from layer 1. Turning them moves at most 0.0%" in effects.summary()


def test_a_layer_that_barely_passes_half_is_not_the_one_that_is_tested(report):
    planes, moved = report["planes"], {0: 0.0, 1: 0.52, 2: 0.94}
    experiment = Experiment(digit_adder(), planes, TEST, None, 1, numbers=None, seed=0)

    def planted(name, scores, _intact):
        return {"moved": torch.full_like(scores.loss, moved.get(getattr(name, "layer", 0)))}

    weigh = partial(mf.Study.weigh, derive=planted, measure="moved", direction="rise")
    changes = {Change("answer", layer, 1): planes.steer(1, layers=layer) for layer in moved}
    assert list(experiment.run(weigh, changes, "moved")[1].contests) == [Change("answer", 2, 1)]


def test_the_tens_digit_has_its_own_story(report):
    effects = report["tens_plane_effects"]
    assert (effects.provenance["shifts"], effects.used_from) == ([10, 30, 50], 1)


def test_each_planted_period_reaches_the_logits_alone(report):
    table = report["period_effects"].overview()
    assert table["layer"].tolist() == [1] * 5
    assert table[["followed", "own_share"]].to_numpy() == pytest.approx(1, abs=0.1)
    assert (table["p_value"] == 0.05).all()
    # One period cannot outvote the other four.
    assert "do not all act apart" in report["period_effects"].summary()


def test_periods_that_decide_separate_remainders_act_apart():
    model, problems = tiny.planted_periods([7, 11], size=77)
    planes = fourier.fit_planes(model, problems[::2], periods=[7, 11], layers=1)
    found = fourier.period_effects(model, planes, problems[1::2], controls=0)
    assert found.table["moved_alone"].tolist() == [1, 1]
    assert "The periods act apart" in found.summary()
    # With a part of the periods, only the remainder that they decide has to move.
    planes = fourier.fit_planes(model, problems[::2], periods=7, layers=1)
    assert fourier.plane_effects(model, planes, problems[1::2], controls=0).provenance["modulus"] == 7


def test_the_module_and_the_neurons_that_write_are_named(report):
    first = report["plane_writers"].overview().drop_duplicates("period")
    assert set(zip(first["site"], first["layer"], strict=True)) == {("attn", 1)}
    found = fourier.plane_writers(digit_adder(), report["planes"], TASK.validation.at_digit(0), TEST, layer=2, top=18)
    assert found.table.groupby("period")["share"].sum().to_numpy() == pytest.approx(1, abs=1e-3)
    assert sorted(zip(found.neurons["layer"], found.neurons["neuron"], strict=True)) == [
        (2, neuron) for neuron in range(20) if neuron % 10 != 1
    ]
    by_mlp = found.table.query("site == 'mlp' and layer == 2")["share"].mean()
    assert found.provenance["neuron_share"] == pytest.approx(by_mlp, abs=0.01)
    assert found.removal["accuracy"][1] < 0.3
    assert found.removal["p_value"][1] == 0.05


def test_planes_agree_with_the_lens_only_once_they_reach_the_unembedding(report):
    by_layer = report["lens_agreement"].table.groupby("layer")
    assert by_layer["overlap"].max()[1] < 0.02 < 0.1 < by_layer["overlap"].min()[2]
    assert by_layer["in_phase"].min()[2] > 0.99


def test_a_quantity_that_moves_the_answer_otherwise_says_how(report):
    planes = fourier.fit_planes(digit_adder(), TRAIN, of=lambda a, b: -a - b, periods=PERIODS, layers=1)
    options = {"shifts": 3, "controls": 0}
    assert fourier.plane_effects(digit_adder(), planes, TEST, **options).table["moved"][0] == 0
    options["answers_after"] = lambda shift: [answer - shift for answer in TEST.answers]
    assert fourier.plane_effects(digit_adder(), planes, TEST, **options).table["moved"][0] == 1


def test_a_test_that_could_not_fail_is_refused(report):
    model, planes = digit_adder(), report["planes"]
    with pytest.raises(mf.InputError, match="predicts no change"):
        fourier.plane_effects(model, planes, TEST, shifts=10)
    with pytest.raises(mf.InputError, match=r"at_digit\(0\)"):
        fourier.plane_effects(model, planes, TASK.test)
    with pytest.raises(mf.InputError, match="fitted on all these"):
        fourier.plane_effects(model, planes, TRAIN[:8], layers=1, controls=0)
    found = fourier.plane_effects(model, planes, TASK.train[392:420].at_digit(0), layers=1, controls=0)
    assert found.provenance["examples"] == 20
    assert "8 problems are left out" in found.notes[0]


def test_a_model_without_a_tokenizer_gets_planes_on_its_circle():
    pairs = torch.cartesian_prod(torch.arange(11), torch.arange(11))
    problems = mf.Problems.from_tokens(pairs, pairs.sum(1) % 11, operand_positions=(0, 1))
    planes = fourier.fit_planes(tiny.toy(), problems[pairs.sum(1) % 2 == 0], periods=[11, 5.5])
    with pytest.warns(mf.MechFourierWarning, match="cannot do this task"):
        found = fourier.plane_effects(tiny.toy(), planes, problems[pairs.sum(1) % 2 == 1], layers=0, controls=0)
    assert (found.provenance["modulus"], found.used_from) == (11, None)


def test_the_search_finds_the_only_setting_that_works_and_says_when_none_does():
    found = fourier.find_prompt(planted_adder.memoriser())
    assert (found.can_add, found.templates, found.operands) == (True, ("{a} + {b} =",), range(10, 50))
    assert mf.evaluate(planted_adder.memoriser(), found.task().test).accuracy == 1
    unable = fourier.find_prompt(tiny.loaded("gpt2"))
    assert "cannot add" in unable.summary()
    assert unable.task().test == mf.addition().test


@pytest.mark.parametrize(("flags", "right"), [([], True), (["--shots", "0"], False)])
def test_the_command_searches_unless_it_is_told_the_problems(flags, right, tmp_path, monkeypatch):
    model = planted_adder.memoriser()
    monkeypatch.setattr(mf, "load", lambda *_, **__: model)
    arguments = ["fourier", "model", "--only", "score", "--limit", "20", "--json", "--out", str(tmp_path / "out")]
    results = json.loads(CliRunner().invoke(app, arguments + flags, catch_exceptions=False).stdout)["results"]
    assert ("prompt" in results) == right == (mf.load_result(tmp_path / "out/score.safetensors").accuracy == 1)


def test_a_digit_tokenizer_gets_planes_unasked_and_its_writers_on_the_digit():
    task = mf.make_task(operator.add, planted_adder.TEMPLATE, operands=range(10, 30))
    report = mf.analyse_fourier(digit_adder(), task.test, validation=task.validation, train=task.train)
    assert {"planes", "plane_effects", "tens_plane_writers", "attribution", "heads", "neurons"} <= set(report)
    assert "digit by digit" in report.skipped["ablation"]
    top = report["attribution"].table.sort_values("margin").iloc[-1]
    assert (top.site, top.layer) == ("mlp", 2)


@pytest.mark.real
def test_turning_the_planes_moves_smollm2s_units_digit_and_turning_the_decoys_does_not():
    model = mf.load("HuggingFaceTB/SmolLM2-360M", device="cpu")
    examples = mf.Problems(["23 + 45 =", "37 + 15 =", "12 + 29 =", "46 + 38 ="], [68, 52, 41, 84])
    train, test = (part.with_examples(examples).at_digit(0) for part in (TASK.train[:130], TASK.test[:16]))
    planes = fourier.fit_planes(model, train, periods=PERIODS, layers=30)
    answer, decoy = fourier.plane_effects(model, planes, test, shifts=3, controls=0).table["moved"]
    assert answer > 0.8 > 0.2 > decoy
