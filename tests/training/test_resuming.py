"""A run that is stopped and resumed equals an unbroken one, bit for bit."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import Trainer

import mechfourier as mf
from mechfourier.training import FineTuning, finetune_and_remove, pretrain
from tests import tiny
from tests.training.test_pretraining import CORPUS, settings

# Three steps to an epoch, so that the checkpoints fall inside the first, inside the second and at its end.
SUMS = mf.Problems([f"Total of {n} and 1:" for n in range(30)], range(1, 31))
ARITHMETIC = {"steps": 7, "batch_size": 8, "checkpoint_steps": 2, "warmup_steps": 1, "dropout": True}
TUNING = {"epochs": 2, "batch_size": 4, "learning_rate": 1e-3, "checkpoint_steps": 2, "keep_models": True}


def assert_same_weights(first, second):
    [name] = [path.name for path in first.glob("*model.safetensors")]
    torch.testing.assert_close(load_file(second / name), load_file(first / name), atol=0, rtol=0)


def assert_same_run(first, second):
    assert_same_weights(first, second)
    records = [json.loads((folder / "mechfourier.json").read_text()) for folder in (first, second)]
    assert records[0] == records[1]


def stopped_copy(run, copy, step):
    """A finished arithmetic run as it was just after it had saved this step."""
    for checkpoint in run.glob("checkpoint-*"):
        if int(checkpoint.name.removeprefix("checkpoint-")) <= step:
            shutil.copytree(checkpoint, copy / checkpoint.name)
    record = json.loads((run / "mechfourier.json").read_text())
    del record["curve"], record["scores"]
    (copy / "mechfourier.json").write_text(json.dumps(record))
    return copy


@pytest.fixture
def steps_taken(monkeypatch):
    taken, original = [], Trainer.training_step

    def training_step(self, *args, **kwargs):
        taken.append(self.state.global_step + 1)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(Trainer, "training_step", training_step)
    return taken


def score_task(images=False):
    """A regression, since a correlation moves with any change to any weight."""
    scores = [n / 12 for n in range(12)]
    if images:
        pixels = np.random.default_rng(0).integers(0, 255, (12, 16, 16, 3), dtype=np.uint8)
        data = mf.data.Images([Image.fromarray(image) for image in pixels], scores)
    else:
        data = mf.data.Labelled(["the " * (1 + n % 3) + str(n) for n in range(12)], scores)
    return mf.data.LabelledTask(data, {"dev": data})


@pytest.mark.parametrize(
    ("family", "regime"),
    [
        *((family, regime) for family in tiny.DECODERS for regime in ("lora", "full")),
        *((family, regime) for family in ("gpt2", "gpt_neox") for regime in ("scratch", "frozen-embeddings")),
    ],
)
def test_arithmetic_in_every_family_and_regime(family, regime, folders, tmp_path, steps_taken):
    options = {"model": folders[family], "regime": regime, **ARITHMETIC}
    mf.train(tmp_path / "whole", SUMS, **options)
    steps_taken.clear()
    mf.train(stopped_copy(tmp_path / "whole", tmp_path / "resumed", 4), SUMS, **options)
    assert steps_taken == [5, 6, 7]
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


@pytest.fixture(scope="module")
def whole(folders, tmp_path_factory):
    """An unbroken run, and the call that makes it in any folder."""

    def train(folder):
        return mf.train(folder, SUMS, model=folders["gpt2"], regime="full", half=True, **ARITHMETIC)

    folder = tmp_path_factory.mktemp("whole")
    train(folder)
    return folder, train


@pytest.mark.parametrize("step", [2, 6, 7])
def test_from_inside_an_epoch_from_its_end_and_from_the_last_step(step, whole, tmp_path, steps_taken):
    folder, train = whole
    train(stopped_copy(folder, tmp_path, step))
    assert steps_taken == list(range(step + 1, 8))
    assert_same_run(folder, tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"])
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_checkpoint_with_a_truncated_or_lost_file_is_trained_again(name, is_lost, whole, tmp_path, steps_taken):
    folder, train = whole
    path = stopped_copy(folder, tmp_path, 6) / "checkpoint-6" / name
    if is_lost:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(mf.MechFourierWarning, match=f"checkpoint-6 cannot be resumed.*{name}"):
        train(tmp_path)
    assert steps_taken == [5, 6, 7]
    assert_same_run(folder, tmp_path)


def test_a_record_without_the_optional_entries_resumes(whole, tmp_path, steps_taken):
    folder, train = whole
    path = stopped_copy(folder, tmp_path, 4) / "mechfourier.json"
    record = json.loads(path.read_text())
    record.pop("inputs", None)
    for name in ("width", "decay", "weight_decay", "beta2"):
        record["settings"].pop(name, None)
    path.write_text(json.dumps(record))
    train(tmp_path)
    assert steps_taken == [5, 6, 7]
    assert_same_weights(folder, tmp_path)


def with_gamma_and_beta(folder, copy):
    """The same BERT with its norms' weights named as in the original checkpoints, such as bert-base-cased."""
    shutil.copytree(folder, copy)
    renamed = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): weight
        for name, weight in load_file(folder / "model.safetensors").items()
    }
    save_file(renamed, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.mark.parametrize("family", ["original bert", "vit", *tiny.ENCODERS, *tiny.DECODERS])
def test_a_classifier_of_every_family(family, folders, tmp_path, interrupt):
    model = with_gamma_and_beta(folders["bert"], tmp_path / "bert") if family == "original bert" else folders[family]
    task, options = score_task(images=family == "vit"), {"dims": [3], "seeds": 0, "settings": FineTuning(**TUNING)}
    unbroken = finetune_and_remove(model, task, tmp_path / "whole", **options)
    with interrupt(5):
        finetune_and_remove(model, task, tmp_path / "resumed", **options)
    interrupt(3)  # Going on from anywhere but the last checkpoint would now fail.
    resumed = finetune_and_remove(model, task, tmp_path / "resumed", **options)
    assert_same_weights(tmp_path / "whole/task-0-seed-0", tmp_path / "resumed/task-0-seed-0")
    pd.testing.assert_frame_equal(resumed.runs, unbroken.runs, check_exact=True)


@pytest.mark.parametrize("head_only", [False, True])
def test_a_head_alone_and_a_run_with_dimensions_removed_throughout(head_only, folders, tmp_path, interrupt):
    def run(name):
        tuning = FineTuning(head_only=head_only, head_seed=5, **TUNING)
        task = score_task(images=True)
        return finetune_and_remove(
            folders["vit"], task, tmp_path / name, dims=[3], seeds=1, settings=tuning, remove_before=True
        )

    unbroken = run("whole")
    for finished in (0, 1):
        with interrupt(5, skip=finished):
            run("resumed")
    pd.testing.assert_frame_equal(run("resumed").runs, unbroken.runs, check_exact=True)


def test_pretraining_with_its_curve(folders, tmp_path, interrupt):
    # The loss is logged every second step, so the checkpoint of step 9 falls between two entries.
    options = settings(folders, schemes=["SENTENCE_FREQ"], steps=12, checkpoint_steps=9)
    pretrain(CORPUS, tmp_path / "whole", **options)
    with interrupt(10):
        pretrain(CORPUS, tmp_path / "resumed", **options)
    interrupt(0)
    pretrain(CORPUS, tmp_path / "resumed", **options)
    assert_same_weights(tmp_path / "whole/SENTENCE_FREQ", tmp_path / "resumed/SENTENCE_FREQ")
    first, second = (json.loads((tmp_path / name / "mechfourier.json").read_text()) for name in ("whole", "resumed"))
    assert first == second
