import json
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn.metrics import f1_score, matthews_corrcoef
from transformers import AutoModelForSequenceClassification, EsmTokenizer, Trainer

import mechfourier as mf
from mechfourier.data.labelled_tasks import GLUE
from mechfourier.training import FineTuning, finetune_and_remove, removal
from mechfourier.training.classifiers import training_order
from mechfourier.training.removal_table import RemovalTable, over_seeds, runs_table
from mechfourier.training.task_metrics import by_chance, metric_of, resampled
from mechfourier.training.task_preparation import shortened
from tests import tiny

QUICK = FineTuning(epochs=1, batch_size=8, max_tokens=48)


def easy_task():
    """The label is whether a text starts with "bread"."""
    texts = [f"{word} {n}" for n in range(24) for word in ("bread", "glacier")]
    data = mf.data.Labelled(texts, ["food", "ice"] * 24)
    return mf.data.LabelledTask(data.take(range(32)), {"dev": data.take(range(32, 48))}, "easy", ("accuracy", "f1"))


def test_all_eight_glue_tasks_run_with_their_own_metrics(folders, shared, tmp_path):
    tasks = [mf.data.glue(name, shared / "data/glue") for name in GLUE]
    assert [len(task.train) for task in tasks] == [8551, 10000, 3668, 5749, 6000, 6000, 4000, 2490]
    small = [task.sample(16, 16) for task in tasks]
    table = finetune_and_remove(folders["bert"], small, tmp_path, dims=[3], seeds=0, settings=QUICK, controls=0).table
    metrics = table.groupby("task", sort=False)["metric"].agg(lambda names: " ".join(names.unique())).tolist()
    assert metrics == ["matthews", "accuracy", "f1 accuracy", "pearson spearman", "f1 accuracy", *["accuracy"] * 3]
    assert table["score"].notna().all()


def test_the_table_is_what_the_kept_models_score(folders, tmp_path):
    task, dims = easy_task(), list(range(0, 64, 8))
    settings = FineTuning(epochs=6, batch_size=8, learning_rate=2e-3, keep_models=True)
    found = finetune_and_remove(
        folders["bert"], task, tmp_path, dims=dims, seeds=[0, 1], settings=settings, remove_before=True, controls=1
    )
    runs, dev = found.runs.set_index(["seed", "removed", "metric"])["score"], task.evaluation["dev"]
    assert runs[0, "none", "accuracy"] == runs[0, "before fine-tuning", "accuracy"] == 1
    model = mf.load(tmp_path / "task-0-seed-1")
    with mf.patched(model, mf.zero_dims(dims)):
        assert runs[1, "together", "f1"] == pytest.approx(f1_score([0, 1] * 8, mf.evaluate(model, dev).predictions))
    alone = mf.outliers.dim_damage(model, dev, dims, controls=1, seed=1).table
    own = found.runs.query("seed == 1 and metric == 'accuracy' and removed != 'before fine-tuning'")
    columns = ["removed", "loss", "damage_low", "control", "control_loss", "p_value", "verdict"]
    pd.testing.assert_frame_equal(own[columns].reset_index(drop=True), alone[columns], atol=1e-5, check_dtype=False)
    together = found.table.query("removed == 'together' and metric == 'accuracy'").iloc[0]
    assert together["change"] == pytest.approx(together["score"] - found.table["score"][0])
    row = found.table.query("removed == 'random' and metric == 'accuracy'").iloc[0]
    assert (row["score"], row["spread"]) == pytest.approx(
        (runs[:, "random", "accuracy"].mean(), runs[:, "random", "accuracy"].std())
    )
    base, trained = (
        mf.load(path).original_model.bert.encoder.layer[0].output.LayerNorm.bias
        for path in (folders["bert"], tmp_path / "task-0-seed-0-before")
    )
    assert (base == trained).tolist() == [dim in dims for dim in range(64)]  # Removed throughout, so never trained.


def test_bf16_is_for_the_training_alone(folders, tmp_path):
    dtypes = set()

    def note(module, _inputs, output):
        if isinstance(module, torch.nn.Linear):
            dtypes.add((torch.is_grad_enabled(), module.weight.dtype, output.dtype))

    settings = FineTuning(epochs=6, batch_size=8, learning_rate=2e-3, bf16=True)
    job = partial(finetune_and_remove, folders["bert"], easy_task(), tmp_path, dims=[3], seeds=0, controls=0)
    with torch.nn.modules.module.register_module_forward_hook(note):
        assert job(settings=settings).table["score"][0] == 1
    assert dtypes == {(True, torch.float32, torch.bfloat16), (False, torch.float32, torch.float32)}
    with pytest.raises(mf.InputError, match="bf16 was True"):
        job(settings=replace(settings, bf16=False))


def test_a_planted_outlier_is_found_in_its_own_layer_and_an_idle_dimension_is_not(folders, tmp_path, monkeypatch):
    model, _ = tiny.planted_outlier("ForSequenceClassification")
    texts = [f"{text[:40]} {n}" for n in range(4) for text in tiny.texts(8)]
    data = mf.data.Labelled(texts, [0] * len(texts), classes=list(model.config.id2label.values()))
    monkeypatch.setattr(removal, "new_classifier", lambda *_: model.eval())
    monkeypatch.setattr(removal, "train_classifier", lambda *_: None)
    task = mf.data.LabelledTask(data, {"dev": data})
    found = finetune_and_remove(folders["bert"], task, tmp_path, dims=[17, 5], seeds=[0, 1], by_layer=16)
    whole = found.table[found.table["layer"].isna()].set_index("removed")
    assert whole["verdict"].tolist() == ["untested", "found", "not found", "found", "untested"]
    assert whole["found_in"].tolist() == [0, 2, 0, 2, 0]
    worst = found.worst_layers.query("removed == '17'")
    assert worst[["layer", "verdict"]].to_numpy().tolist() == [[1, "found"]] * 2
    assert set(found.table.dropna(subset="layer")["examples"]) == {16}
    assert found.overview()["found"].tolist() == ["17, together"]
    bars = {bar.name: bar.marker.color for bar in found.figure().data}
    assert all(line.line.color == bars[line.name] for line in found.layer_figure().data)
    assert found.summary().endswith("for 17 in layer 1 and them all in layer 1.")
    assert found.summary().startswith("custom was not learnt")  # One answer to everything does as well.


def test_a_finding_has_to_hold_in_every_seed():
    cell = {"task": "t", "split": "dev", "metric": "f1", "layer": None, "examples": 9}
    seeds = {"a": [(0.05, "found"), (0.02, "found")], "b": [(0.02, "found"), (0.5, "not found")]}
    rows = [
        cell | {"removed": removed, "seed": seed, "score": seed, "p_value": q, "q_value": q, "verdict": verdict}
        for removed, own in seeds.items()
        for seed, (q, verdict) in enumerate(own)
    ]
    table = over_seeds(runs_table(rows))[["score", "found_in", "q_value", "verdict"]]
    assert table.to_numpy().tolist() == [[0.5, 2, 0.05, "found"], [0.5, 1, 0.5, "not found"]]
    runs = runs_table(rows).replace({"removed": {"a": "none", "b": "7"}})
    summary = RemovalTable(table=over_seeds(runs), runs=runs, provenance={"dims": [7]}).summary()
    assert summary.endswith("is not shown to beat random dimensions and pushes. In t it beats them in 1 of 2 seeds.")


@pytest.mark.parametrize("classes", [2, 4])
def test_the_metrics_are_those_of_scikit_learn_and_scipy(classes):
    rng = np.random.default_rng(0)
    truth = rng.integers(min(classes, 3), size=300)  # The split may lack a class that a removal makes the model guess.
    guesses = np.where(rng.random(300) < 0.6, truth, rng.integers(classes, size=300))
    wanted = {
        "f1": f1_score(truth, guesses, labels=np.unique(truth), average="binary" if classes == 2 else "macro"),
        "matthews": matthews_corrcoef(truth, guesses),
        "pearson": stats.pearsonr(truth, guesses).statistic,
        "spearman": stats.spearmanr(truth, guesses).statistic,
    }
    for name, score in wanted.items():
        found = resampled(metric_of(name, classes, truth), truth, guesses, truth)
        assert (found["score"], found["change"]) == pytest.approx((score, score - 1))
        assert found["score_low"] < score < found["score_high"] < score + 0.12
    found = resampled(metric_of("accuracy", classes, truth), truth, guesses, guesses)
    error = stats.sem(truth == guesses)
    assert found["score_high"] - found["score_low"] == pytest.approx(2 * 1.96 * error, rel=0.1)
    assert found["change_low"] == found["change_high"] == 0
    chance = [by_chance(metric_of(name, classes, truth), classes, truth) for name in ("accuracy", "matthews")]
    assert chance == pytest.approx([np.bincount(truth).max() / 300, 0])


def test_a_score_is_not_given_a_metric_of_classes(folders, tmp_path):
    data = mf.data.Labelled(["a", "b"], [0.5, 1.5])
    with pytest.raises(mf.InputError, match="has no f1"):
        finetune_and_remove(folders["bert"], mf.data.LabelledTask(data, {"dev": data}, metrics=("f1",)), tmp_path)


def test_every_row_is_trained_on_once_an_epoch_in_batches_of_about_one_length():
    lengths = np.random.default_rng(0).integers(5, 100, 1003)
    order = training_order(lengths.tolist(), 3, 8, 0)
    assert np.bincount(order).tolist() == [3] * 1003
    padded = lengths[order[:3008]].reshape(-1, 8).max(1)
    assert padded.mean() < 1.05 * lengths.mean()
    assert abs(np.corrcoef(padded[:31], range(31))[0, 1]) < 0.6  # The batches of a pool are shuffled.


def test_a_killed_job_keeps_its_finished_seeds_and_ends_the_same(folders, tmp_path, interrupt):
    settings = FineTuning(epochs=2, batch_size=8, learning_rate=1e-3, checkpoint_steps=3)
    task = mf.data.LabelledTask(
        *(lambda d: (d, {"dev": d}))(mf.data.Labelled([f"the {n}" for n in range(32)], [n / 32 for n in range(32)]))
    )

    def run(name, **options):
        return finetune_and_remove(
            folders["bert"],
            task,
            tmp_path / name,
            **{"dims": [3, 9], "seeds": [0, 1], "settings": settings, "by_layer": True, "controls": 1} | options,
        )

    whole = run("whole")
    with interrupt(5, skip=1):
        run("killed")
    with pytest.raises(mf.InputError, match="dims was"):
        run("killed", dims=[3])
    stop = interrupt(0)  # Any training from its start would now fail.
    resumed = run("killed")
    pd.testing.assert_frame_equal(resumed.runs, whole.runs)
    assert sorted(whole.table["layer"].dropna().unique()) == [0, 1, 2]
    assert len(whole.figures()) == 3
    with stop:
        run("killed", seeds=[2])


@pytest.mark.parametrize("head_only", [False, True])
def test_a_vit_learns_image_folders(folders, tmp_path, head_only):
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        for name, colour in (("red", (200, 0, 0)), ("blue", (0, 0, 200))):
            (tmp_path / "colours" / split / name).mkdir(parents=True)
            for n in range(8):
                Image.fromarray((rng.integers(0, 50, (16, 16, 3)) + colour).astype(np.uint8)).save(
                    tmp_path / f"colours/{split}/{name}/{n}.png"
                )
    settings = FineTuning(head_only=head_only, epochs=10, batch_size=8, learning_rate=2e-2 if head_only else 1e-3)
    table = finetune_and_remove(
        folders["vit"],
        mf.data.folder_task(tmp_path / "colours"),
        tmp_path / "run",
        dims=[3],
        seeds=0,
        settings=settings,
    ).table
    assert table.set_index("removed")["score"]["none"] == 1


def test_long_texts_are_shortened_with_a_note(folders, tmp_path):
    data = mf.data.Labelled(tiny.texts(4), [0, 1, 0, 1], [" ".join(tiny.texts()), "a", "b", "c"])
    with pytest.warns(mf.MechFourierWarning, match="2 texts of custom were shortened"):
        finetune_and_remove(
            folders["bert"],
            mf.data.LabelledTask(data, {"dev": data}),
            tmp_path,
            dims=[3],
            seeds=0,
            settings=FineTuning(epochs=1),
        )


def test_a_decoders_head_reads_the_last_token(folders, tmp_path):
    data = mf.data.Labelled(["The a", "The ferry of b"] * 8, [1, 2] * 8)
    settings = FineTuning(head_only=True, epochs=10, learning_rate=2e-2)
    found = finetune_and_remove(
        folders["gpt2"], mf.data.LabelledTask(data, {"dev": data}), tmp_path, dims=3, seeds=0, settings=settings
    )
    assert found.table["score"][0] == 1


@pytest.mark.parametrize("padding", ["own token", "on the left", "added without resizing", "other than the config's"])
def test_a_decoder_classifier_is_trained_and_scored_on_each_texts_last_token(padding, tmp_path):
    model, tokenizer = tiny.plain("gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    tokenizer.add_special_tokens({"pad_token": "<pad>" if padding == "added without resizing" else "~"})
    model.config.pad_token_id = 5 if padding == "other than the config's" else None
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left" if padding == "on the left" else "right"
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    data = mf.data.Labelled([" of" * n + f" {n}" for n in range(8)], [n / 8 for n in range(8)])
    frozen = FineTuning(epochs=1, batch_size=8, learning_rate=1e-12, keep_models=True)
    losses, original = [], Trainer.training_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "training_step", lambda *args: losses.append(original(*args)) or losses[-1])
        task = mf.data.LabelledTask(data, {"dev": data})
        found = finetune_and_remove(tmp_path / "model", task, tmp_path / "run", dims=3, seeds=0, settings=frozen)
    kept = AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/task-0-seed-0")
    alone = np.array([kept(tokenizer(text, return_tensors="pt")["input_ids"]).logits.item() for text in data.texts])
    assert losses[0].item() == pytest.approx(np.mean((alone - data.labels) ** 2), rel=1e-4)
    assert found.table["score"][0] == pytest.approx(np.corrcoef(alone, data.labels)[0, 1], abs=1e-4)


def protein_tokenizer(folder):
    (folder / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", "<mask>", *"ACDE"]))
    return EsmTokenizer(str(folder / "vocab.txt"))


@pytest.mark.parametrize("kind", ["encoder", "decoder", "protein"])
@pytest.mark.parametrize("paired", [False, True])
def test_shortened_texts_have_the_tokens_that_truncation_keeps(kind, paired, tmp_path):
    if kind == "protein":
        tokenizer, texts = protein_tokenizer(tmp_path), ["ACDE" * n for n in (1, 9, 4, 20)]
    else:
        tokenizer, texts = getattr(tiny, f"{kind}_tokenizer")(), ["the a", *tiny.texts(3)]
    pairs = texts[::-1] if paired else None
    data = mf.data.Labelled(texts, [0, 1, 0, 1], pairs)
    cut = shortened(mf.data.LabelledTask(data, {"dev": data}), tokenizer, 21)[0].train
    assert (
        tokenizer(cut.texts, cut.pairs)["input_ids"]
        == tokenizer(texts, pairs, truncation=True, max_length=21).input_ids
    )


def test_a_run_that_version_0_1_began_is_resumed_with_its_finished_seeds(folders, tmp_path):
    def run(seeds):
        settings = FineTuning(head_only=True, epochs=1, learning_rate=1e-6)
        return finetune_and_remove(folders["bert"], easy_task(), tmp_path, dims=3, seeds=seeds, settings=settings)

    run(0)
    record = json.loads((tmp_path / "mechfourier.json").read_text())
    del record["settings"]["in_rounds"], record["inputs"]
    assert record["settings"]["draws"] == 19
    keys = ["task", "split", "metric", "removed", "layer", "seed", "examples"]
    rows = record["steps"]["easy, seed 0"]["rows"]
    record["steps"]["easy, seed 0"] = [{key: row[key] for key in keys} | {"score": 0.25} for row in rows]
    (tmp_path / "mechfourier.json").write_text(json.dumps(record))
    alone, both = run(0), run([0, 1])
    assert alone.table["score"].eq(0.25).all()
    assert alone.summary().endswith("No controls were drawn.")
    assert both.runs.query("seed == 0")["score"].eq(0.25).all()
    assert both.runs.query("seed == 1 and removed == '3'")["verdict"].ne("untested").all()
    assert both.table["verdict"].eq("untested").all()
