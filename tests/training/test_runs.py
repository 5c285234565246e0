"""A run's folder: what it refuses to resume, what starting over deletes, and the device that it trains on."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
from PIL import Image
from transformers import TrainingArguments

import mechfourier as mf
from mechfourier.training import FineTuning, emergence, finetune_and_remove, pretrain
from tests import tiny
from tests.training.test_pretraining import CORPUS, settings
from tests.training.test_resuming import SUMS, assert_same_run, score_task

BRIEF = {"steps": 4, "batch_size": 8, "checkpoint_steps": 2, "warmup_steps": 1}
ONCE = {"dims": [3], "seeds": 0, "settings": FineTuning(epochs=1, keep_models=True)}


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def write_own(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return names


def test_starting_over_in_a_linked_folder_gives_a_fresh_run(folders, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    options = {"model": folders["gpt2"], **BRIEF}
    mf.train(tmp_path / "link", SUMS, **options)
    mf.train(tmp_path / "link", SUMS, seed=1, force=True, **options)
    mf.train(tmp_path / "fresh", SUMS, seed=1, **options)
    assert (tmp_path / "link").is_symlink()
    assert_same_run(tmp_path / "fresh", tmp_path / "disk")


def test_a_run_never_deletes_or_changes_the_users_files(folders, tmp_path):
    run, options = tmp_path / "run", {"model": folders["gpt2"], "keep_checkpoints": 1, **BRIEF}
    mine = write_own(run, ".git/HEAD", ".env")
    mf.train(run, SUMS, force=True, **options)
    mine += write_own(run, "README.md", "config.json", "results/plot.png", "checkpoint-best/model.safetensors")
    mine += write_own(run, "checkpoint-4/notes.txt")
    (run / "checkpoint-9").symlink_to(run / "checkpoint-best")
    mf.train(run, SUMS, force=True, **options | {"steps": 3})
    assert [(run / name).read_text() for name in mine] == ["mine"] * len(mine)
    mf.train(tmp_path / "fresh", SUMS, **options | {"steps": 3})
    assert files_in(run) == files_in(tmp_path / "fresh") | set(mine)
    assert [path.name for path in (tmp_path / "fresh").glob("checkpoint-*")] == ["checkpoint-3"]


def test_starting_over_leaves_nothing_of_any_earlier_job(folders, tmp_path):
    tuned = {"task": score_task(), "finetuning": ONCE["settings"], "force": True}
    jobs = [
        lambda: mf.train(tmp_path, SUMS, model=folders["gpt2"], regime="full", **BRIEF),
        lambda: pretrain(CORPUS, tmp_path, **tuned, **settings(folders, schemes=["CHUNK"], steps=2)),
        lambda: emergence([folders["bert"]], tiny.texts(), tmp_path, dims=3, sample=12, **tuned),
        lambda: finetune_and_remove(folders["vit"], score_task(images=True), tmp_path, force=True, **ONCE),
        lambda: mf.train(tmp_path, SUMS, model=folders["gpt2"], force=True, **BRIEF),
    ]
    tops = []
    for job in jobs:
        job()
        tops.append({path.name for path in tmp_path.iterdir()} - {"mechfourier.json"})
    assert tops[1:] == [
        {"corpus", "CHUNK", "CHUNK-finetuned"},
        {"finetuned-0"},
        {"task-0-seed-0"},
        {"adapter_config.json", "adapter_model.safetensors", "checkpoint-2", "checkpoint-4"},
    ]


def test_starting_over_never_deletes_the_model_that_the_job_reads(folders, tmp_path):
    mf.train(tmp_path, SUMS, model=folders["gpt2"], regime="full", **BRIEF)
    before = files_in(tmp_path)
    with pytest.raises(mf.InputError, match="would delete"):
        mf.train(tmp_path, SUMS, model=tmp_path, force=True, **BRIEF)
    with pytest.raises(mf.InputError, match="would delete"):
        emergence(tmp_path, tiny.texts(), tmp_path, force=True)
    assert files_in(tmp_path) == before


def test_a_job_is_not_resumed_on_other_weights_under_the_same_name(folders, tmp_path):
    model = shutil.copytree(folders["gpt2"], tmp_path / "model")
    jobs = [
        lambda: mf.train(tmp_path / "train", SUMS, model=model, **BRIEF),
        lambda: finetune_and_remove(model, score_task(), tmp_path / "finetune", **ONCE),
        lambda: emergence([model], tiny.texts(), tmp_path / "emergence", dims=3, sample=4),
    ]
    for job in jobs:
        job()
    tiny.plain("gpt2", seed=1)[0].save_pretrained(model)
    for job in jobs:
        with pytest.raises(mf.InputError, match="a change to the weights"):
            job()


def test_fine_tuning_is_not_resumed_with_other_images_or_metrics(folders, tmp_path):
    task = score_task(images=True)
    first = finetune_and_remove(folders["vit"], task, tmp_path, **ONCE)
    black = replace(task.train, sources=[Image.new("RGB", (16, 16)), *task.train.sources[1:]])
    with pytest.raises(mf.InputError, match="a change to the images"):
        finetune_and_remove(folders["vit"], replace(task, train=black), tmp_path, **ONCE)
    with pytest.raises(mf.InputError, match="a change to the metrics"):
        finetune_and_remove(folders["vit"], replace(task, metrics=("spearman",)), tmp_path, **ONCE)
    pd.testing.assert_frame_equal(finetune_and_remove(folders["vit"], task, tmp_path, **ONCE).table, first.table)


def test_pretraining_is_not_resumed_with_another_splitter_or_truncated_tokens(folders, tmp_path, interrupt):
    options = settings(folders, schemes=["SENTENCE"])
    with interrupt(0):
        pretrain(CORPUS, tmp_path, **options)
    with pytest.raises(mf.InputError, match="a change to splitter="):
        pretrain(CORPUS, tmp_path, **options | {"splitter": lambda text: text.split(",")})
    tokens = tmp_path / "corpus/sentences.bin"
    tokens.write_bytes(tokens.read_bytes()[:4000])
    with pytest.raises(mf.InputError, match="are damaged"):
        pretrain(CORPUS, tmp_path, **options)


def test_each_job_trains_on_its_own_device(folders, tmp_path, monkeypatch):
    asked_for_cpu, original = [], TrainingArguments.__post_init__

    def on_the_cpu_anyway(self):
        asked_for_cpu.append(self.use_cpu)
        self.use_cpu = True
        original(self)

    monkeypatch.setattr(TrainingArguments, "__post_init__", on_the_cpu_anyway)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr("transformers.Trainer.train", lambda *_, **__: None)
    for number, device in enumerate(["cpu", None, "cpu"]):
        mf.train(tmp_path / str(number), SUMS, model=folders["gpt2"], device=device, **BRIEF)
    assert asked_for_cpu == [True, False, True]


def test_a_run_whose_loss_is_not_finite_stops_and_reports_no_score(tmp_path):
    model, tokenizer = tiny.plain("gpt2")
    model.transformer.h[1].mlp.c_fc.weight.data[0, 0] = torch.nan
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    with pytest.raises(mf.InputError, match="the loss is nan by step 2"):
        mf.train(tmp_path / "run", SUMS, model=tmp_path / "model", **BRIEF)
