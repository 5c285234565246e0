"""What test_launch.py runs on two processes. Its arguments are a folder and the stages to run in it."""

import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from PIL import Image
from transformers import Trainer

import mechfourier as mf
from tests import tiny
from tests.training.test_pretraining import CORPUS, settings

RANK = os.environ.get("RANK")


def watched_by_one_process(model):
    """A hook turns the shortcuts off, so the two processes would choose different batches."""
    with mf.patched(model, [("blocks.0.hook_mlp_out", lambda x, hook: None)] * (RANK == "1")):
        return mf.evaluate(model, tiny.problems())


def disagree(model, bert, texts):
    """What only one process does wrong is an error in both, after which they are still in step."""
    plain, processor = tiny.vit()
    images = [Image.new("RGB", (16, 16), colour) for colour in ("red", "blue")]
    for reader, data in ((model, tiny.problems()), (bert, texts), (mf.load(plain, tokenizer=processor), images)):
        with pytest.raises(mf.InputError, match="different data"):
            mf.evaluate(reader, data[::-1] if RANK == "1" else data)
    with pytest.raises(mf.InputError, match="or interventions"), mf.patched(bert, mf.zero_dims(int(RANK))):
        mf.evaluate(bert, texts)
    # These make one batch, so the second process fails only if it is given a part of it.
    with pytest.raises(mf.InputError, match="one value for each row"):
        mf.evaluate(model, tiny.problems(8), metric=lambda logits, ids: logits if RANK == "1" else ids)


def analyses():
    model, bert, texts = tiny.loaded("gpt2"), tiny.loaded("bert"), tiny.texts()
    if RANK:
        disagree(model, bert, texts)
    with mf.options(batch_size=5):
        return {
            "watched": watched_by_one_process(model),
            "lens": mf.fourier_lens(model, tiny.problems()),
            "score": mf.evaluate(model, tiny.problems()),
            "lonely": mf.evaluate(model, tiny.problems(1)),
            "ablation": mf.ablate(model, tiny.problems(), controls=1),
            "outliers": mf.find_outliers(bert, texts, candidates=3),
            "frequency": mf.outliers.frequency_correlation(bert, texts, [3], mf.count_tokens(bert, texts)),
        }


def job(name, models, out):
    scores = mf.data.Labelled([f"the {n}" for n in range(24)], [n / 24 for n in range(24)])
    if name == "finetune":
        # Three steps to an epoch, so that the checkpoint of step 4 lies inside the second.
        tuning = mf.training.FineTuning(epochs=3, batch_size=8, learning_rate=1e-3, checkpoint_steps=4)
        task = mf.data.LabelledTask(scores, {"dev": scores})
        return mf.training.finetune_and_remove(
            models / "bert", task, out, dims=[3], seeds=0, settings=tuning, device="cpu"
        )
    if name == "pretrain":
        return mf.training.pretrain(
            CORPUS, out, schemes=["SENTENCE_FREQ"], device="cpu", **settings({"bert": models / "bert"})
        )
    return mf.train(
        out,
        mf.addition(operands=range(12)),
        model=models / "gpt2",
        steps=8,
        batch_size=16,
        checkpoint_steps=4,
        device="cpu",
    )


def at_step_6(act):
    original = Trainer.training_step

    def training_step(self, *args, **kwargs):
        if act and self.state.global_step == 6:
            act()
        return original(self, *args, **kwargs)

    return patch.object(Trainer, "training_step", training_step)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    copy_run = partial(shutil.copytree, folder / "pretrain-whole", folder / "pretrain-killed")
    # A launch can be killed only once, so the other job is copied as a kill would leave it.
    halfway = {
        "pretrain:whole": copy_run if RANK == "0" else None,
        "finetune:killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    for stage in sys.argv[2:]:
        name, _, copy = stage.partition(":")
        out = folder / f"{name}-{'whole' if copy == 'whole' else 'killed'}"
        with at_step_6(halfway.get(stage)):
            results = analyses() if name == "analyses" else {stage: job(name, folder, out)}
        for key, result in results.items():
            result.save(folder / f"{key.replace(':', '-')}.{RANK}")
