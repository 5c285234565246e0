"""Two CPU processes on loopback, under `accelerate launch`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import mechfourier as mf
from tests import launched, tiny

pytestmark = pytest.mark.slow


def launch(folder, *stages):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # accelerate starts several local processes only under --multi_gpu; without a GPU they use gloo on the CPU.
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, "-m", "tests.launched", folder, *stages]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        command, env=on_cpu, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=400
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """After two launches. The first leaves two jobs halfway, and the second resumes them."""
    folder = tmp_path_factory.mktemp("launch")
    for family in ("gpt2", "bert"):
        for part in tiny.plain(family):
            part.save_pretrained(folder / family)
    killed = launch(folder, "analyses", "train:whole", "finetune:whole", "pretrain:whole", "finetune:killed")
    assert killed.returncode != 0
    for part in ("finetune-killed/task-0-seed-0", "pretrain-killed/SENTENCE_FREQ"):
        assert [path.name for path in (folder / part).glob("checkpoint-*")] == ["checkpoint-4"], killed.stderr[-4000:]
    finished = launch(folder, "finetune:resumed", "pretrain:resumed")
    assert finished.returncode == 0, finished.stderr[-4000:]
    return folder


def test_analyses_merge_to_the_result_of_one_process(folder):
    for name, alone in launched.analyses().items():
        for rank in (0, 1):
            pd.testing.assert_frame_equal(
                mf.load_result(folder / f"{name}.{rank}").table, alone.table, rtol=1e-3, atol=1e-5
            )


@pytest.mark.parametrize("job", ["finetune", "pretrain"])
def test_a_killed_job_resumes_to_the_result_of_an_unbroken_one(folder, job):
    whole, resumed = (mf.load_result(folder / f"{job}-{copy}.0").table for copy in ("whole", "resumed"))
    pd.testing.assert_frame_equal(resumed, whole, check_exact=True)


def test_two_processes_train_as_one_does(folder):
    alone, shared = launched.job("train", folder, folder / "train-alone"), mf.load_result(folder / "train-whole.0")
    assert shared.scores["loss"].tolist() == pytest.approx(alone.scores["loss"].tolist(), abs=1e-3)
