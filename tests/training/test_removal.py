import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import f1_score

import mechfourier as mf
from mechfourier.data.labelled_tasks import GLUE
from mechfourier.training import FineTuning, finetune_and_remove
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
    table = finetune_and_remove(folders["bert"], small, tmp_path, dims=[3], seeds=0, settings=QUICK).table
    metrics = table.groupby("task", sort=False)["metric"].agg(lambda names: " ".join(names.unique())).tolist()
    assert metrics == ["matthews", "accuracy", "f1 accuracy", "pearson spearman", "f1 accuracy", *["accuracy"] * 3]
    assert table["score"].between(-1, 1).all()


def test_the_table_is_what_the_kept_models_score(folders, tmp_path):
    task, dims = easy_task(), list(range(0, 64, 2))
    settings = FineTuning(epochs=6, batch_size=8, learning_rate=2e-3, keep_models=True)
    found = finetune_and_remove(
        folders["bert"], task, tmp_path, dims=dims, seeds=[0, 1], settings=settings, remove_before=True
    )
    runs, dev = found.runs.set_index(["seed", "removed", "metric"])["score"], task.evaluation["dev"]
    assert runs[0, "none", "accuracy"] == runs[0, "before fine-tuning", "accuracy"] == 1
    model = mf.load(tmp_path / "task-0-seed-1")
    with mf.patched(model, mf.zero_dims(dims)):
        assert runs[1, "together", "f1"] == pytest.approx(f1_score([0, 1] * 8, mf.evaluate(model, dev).predictions))
    row = found.table.query("removed == 'random' and metric == 'accuracy'").iloc[0]
    assert (row["score"], row["spread"]) == pytest.approx(
        (runs[:, "random", "accuracy"].mean(), runs[:, "random", "accuracy"].std())
    )
    base, trained = (
        mf.load(path).original_model.bert.encoder.layer[0].output.LayerNorm.bias
        for path in (folders["bert"], tmp_path / "task-0-seed-0-before")
    )
    assert (base == trained).tolist() == [dim in dims for dim in range(64)]  # Removed throughout, so never trained.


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
            **{"dims": [3, 9], "seeds": [0, 1], "settings": settings, "by_layer": True} | options,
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
    assert len(whole.figures()) == 2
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
