"""The papers' experiments, on tiny models and for a few steps."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from typer.testing import CliRunner

import mechfourier as mf
from mechfourier import experiments
from mechfourier.cli.main import app
from mechfourier.experiments import EXPERIMENTS
from mechfourier.training.pretraining_recipes import PRETRAINING_PRESETS
from tests import tiny
from tests.training.test_pretraining import by_full_stops


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    done = CliRunner().invoke(app, ["experiment", *line.split(), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


def save(parts):
    for part in parts:
        part.save_pretrained("model")


def shorten(monkeypatch, **changes):
    train, addition = mf.train, mf.addition
    monkeypatch.setattr(mf, "train", lambda *given, **recipe: train(*given, **recipe | {"steps": 2} | changes))
    monkeypatch.setattr(mf, "addition", lambda **options: addition(**options | {"operands": range(10)}))


def save_images(folder, count):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 16, 16, 3), dtype=np.uint8)):
        (folder / f"LABEL_{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"LABEL_{number % 2}/{number}.png")


def save_vit_with_odd_gains():
    """Dimension 9 lies far out in three layers of three, 5 in two, and 30 in one."""
    model, processor = tiny.vit(num_labels=2)
    with torch.no_grad():
        norms = [module for name, module in model.named_modules() if name.endswith("layernorm_after")]
        for norm, dims in zip(norms, ([9, 5], [9, 5], [9, 30]), strict=True):
            norm.weight.fill_(1), norm.bias.zero_()
            norm.weight[dims] = 5
    save([model, processor])


def test_the_list_names_every_experiment_with_what_it_needs():
    listed = CliRunner().invoke(app, ["experiment"]).stdout
    assert [line.split()[0] for line in listed.splitlines() if line[:1].islower()] == list(EXPERIMENTS)
    assert "Give --data GLUE's folder" in listed
    assert run("")["few-shot"]["model"] == "HuggingFaceTB/SmolLM2-360M"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gleu", "'glue'"),
        ("--seeds 2", "Say which"),
        ("glue", "needs --data"),
        ("glue --data absent", "no file or folder"),
        ("few-shot --data .", "--data would have no effect"),
        ("few-shot --seeds 2", "--seeds would have no effect"),
        ("multiplication --dims 3", "--dims would have no effect"),
    ],
)
def test_a_wrong_or_idle_option_is_refused_before_anything_is_written(line, message, tmp_path):
    with pytest.raises(mf.InputError, match=message):
        run(line)
    assert not list(tmp_path.iterdir())


def test_the_short_format_gets_a_bos_and_a_second_call_trains_nothing(monkeypatch):
    save(tiny.plain("gpt2"))
    shorten(monkeypatch, batch_size=8)
    monkeypatch.setattr(mf, "ablate", partial(mf.ablate, controls=0))
    results = run("short-format --model model")["results"]
    assert list(results) == ["score", "training", "lens", "ablation"]
    model, test = mf.load("runs/short-format/seed-0"), mf.addition(templates="{a},{b}+").test
    assert model.cfg.default_prepend_bos
    assert results["ablation"]["table"][0]["loss"] == pytest.approx(mf.evaluate(model, test).loss)

    monkeypatch.delattr("transformers.Trainer.training_step")
    assert run("short-format --model model")["results"]["score"]["table"] == results["score"]["table"]
    with pytest.raises(mf.InputError, match="other settings"):
        run("multiplication --model model --out runs/short-format")


def test_multiplication_is_scored_on_products_that_it_never_saw(monkeypatch):
    save(tiny.plain("gpt2"))
    shorten(monkeypatch, width=32, batch_size=8)
    monkeypatch.setattr(mf, "ablate", partial(mf.ablate, controls=0))
    monkeypatch.setattr(experiments, "_LARGEST_NARROW_NUMBER", 40)
    monkeypatch.setattr(mf, "multiplication", partial(mf.multiplication, operands=range(12)))
    results = run("multiplication --model model --seeds 1")["results"]
    test = mf.multiplication(max_product=40, templates="{a}*{b}=").test
    wanted = mf.evaluate(mf.load("runs/multiplication/seed-0"), test).loss
    table = results["ablation"]["table"]
    assert table[0]["loss"] == pytest.approx(wanted)
    assert [row["rank"] for row in table[-3:]] == [9] * 3  # Period 2 has no sine.


def test_schemes_follows_the_first_seed_through_its_checkpoints(shared, monkeypatch):
    save(tiny.plain("bert"))
    small = replace(
        PRETRAINING_PRESETS["narrow"], layers=1, width=16, steps=4, warmup_steps=0, checkpoint_steps=2, beta2=0.98
    )
    monkeypatch.setitem(PRETRAINING_PRESETS, "narrow", small)
    monkeypatch.setattr(
        mf.training, "pretrain", partial(mf.training.pretrain, schemes="SENTENCE", splitter=by_full_stops)
    )
    lines = (shared / "data/wikitext2/valid.raw.txt").read_text(encoding="utf-8").splitlines(keepends=True)
    Path("corpus.txt").write_text("".join(lines[:80]), encoding="utf-8")
    assert list(run("schemes --model model --data corpus.txt --seeds 1 --seed 3")["results"]) == ["seed_3", "emergence"]
    assert set(mf.load_result("runs/schemes/results/emergence.safetensors").table["step"]) == {2, 4}

    config = json.loads(Path("runs/schemes/seed-3/SENTENCE/config.json").read_text())
    assert (config["num_attention_heads"], config["hidden_dropout_prob"]) == (4, 0)
    optimizer = torch.load("runs/schemes/seed-3/SENTENCE/checkpoint-4/optimizer.pt")
    assert optimizer["param_groups"][0]["betas"] == (0.9, 0.98)


def test_embeddings_trains_each_arm_on_each_seed(monkeypatch, tmp_path):
    save(tiny.plain("gpt2"))
    shorten(monkeypatch, width=16, batch_size=8)
    assert list(run("embeddings --model model --seeds 1 --seed 4")["results"]) == ["training", "comparison"]
    records = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("runs/embeddings/*/mechfourier.json"))]
    assert [(record["settings"]["regime"], record["settings"]["seed"]) for record in records] == [
        ("frozen-embeddings", 4),
        ("scratch", 4),
        ("shuffled-embeddings", 4),
    ]


def test_few_shot_has_four_examples_and_does_not_replace_an_earlier_report(monkeypatch):
    save(tiny.plain("gpt2"))
    shorten(monkeypatch)
    run("few-shot --model model --out report")
    wanted = mf.fourier.error_analysis(tiny.loaded("gpt2"), mf.addition(templates="{a} + {b} =").few_shot(4).test)
    assert mf.load_result("report/errors.safetensors").errors.equals(wanted.errors)
    with pytest.raises(mf.InputError, match="already exists"):
        run("few-shot --model model --out report")


def test_vit_removes_what_the_weight_rule_flags_in_half_the_layers(tmp_path):
    save_vit_with_odd_gains()
    save_images(tmp_path / "images", 8)
    results = run("vit --model model --data images --dims 5,2")["results"]
    assert [row["condition"] for row in results["candidates"]["table"]] == ["intact", "9", "5"]
    table = mf.load_result("out/vit/removal.safetensors").table.set_index("removed")
    assert table["verdict"].ne("untested").tolist() == [False, True, True, True, False]
    model = mf.load("model")
    with mf.patched(model, mf.zero_dims([5, 2])):
        assert table["loss"]["together"] == pytest.approx(mf.evaluate(model, mf.read_images("images")).loss)


def test_cifar_removes_the_two_most_flagged_dimensions_on_every_test_image(tmp_path):
    save_vit_with_odd_gains()
    save_images(tmp_path / "task/train", 8), save_images(tmp_path / "task/test", 6)
    run("cifar --model model --data task")
    table = mf.load_result("runs/cifar/results/removal.safetensors").table
    assert table["removed"].tolist() == ["none", "9", "5", "together", "random"]
    assert set(table["examples"]) == {6}
    assert table["verdict"].ne("untested").tolist() == [False, True, True, True, False]


def test_glue_scores_its_tasks_and_marks_those_that_were_not_learnt(shared, monkeypatch):
    save(tiny.plain("bert"))
    sample = mf.data.LabelledTask.sample
    monkeypatch.setattr(mf.data.LabelledTask, "sample", lambda task, *sizes: sample(task, 16, 12))
    run(f"glue --model model --data {shared}/data/glue --dims 3")
    result = mf.load_result("runs/glue/results/removal.safetensors")
    first_metrics = result.table.groupby("task", sort=False)["metric"].first()
    assert first_metrics.tolist() == ["accuracy", "matthews", "f1"]
    assert {note.split()[1] for note in result.notes if "little to lose" in note} == set(first_metrics.index)
    assert result.summary().count("was not learnt") == 3
    run(f"mnli --model model --data {shared}/data/glue --dims 3 --seeds 2")
    assert mf.load_result("runs/mnli/results/removal.safetensors").worst_layers["seed"].tolist() == [0, 1]


def test_wav2vec2_uses_every_clip(tmp_path):
    save(tiny.wav2vec2(tmp_path))
    (tmp_path / "clips").mkdir()
    for number, clip in enumerate(np.random.default_rng(0).uniform(-1, 1, (5, 4000))):
        soundfile.write(tmp_path / f"clips/{number}.wav", clip, 16_000)
    run("wav2vec2 --model model --data clips")
    assert set(mf.load_result("out/wav2vec2/outliers.safetensors").table["pieces"].dropna()) == {5}
