"""Today's code against the last release's, which runs in a process of its own."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks import timing

RELEASE = "6d44f2fb5903563d56ec23062996ef27b209ae2e"
ROOT = Path(__file__).parents[1]
REPORT = """
import mechfourier as mf
share = {share}
if "{half}" == "fourier":
    task = mf.addition()
    test, validation, train = (own[: max(16, int(share * 512))] for own in (task.test, task.validation, task.train))
    mf.analyse_fourier(mf.load("gpt2-addition"), test, validation=validation, train=train)
else:
    mf.analyse_outliers(mf.load("google-bert/bert-base-uncased"), mf.sample_texts()[: max(8, int(share * 24))])
"""


@contextmanager
def released():
    """A folder that holds the released package, and today's benchmarks."""
    archive = subprocess.run(["git", "archive", RELEASE, "mechfourier"], cwd=ROOT, capture_output=True, check=True)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
        shutil.copytree(ROOT / "benchmarks", Path(folder) / "benchmarks")
        yield folder


def python(folder, *arguments):
    """What Python prints, with the package in this folder."""
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"python {' '.join(arguments)} failed in {folder}:\n{done.stderr[-2000:]}")
    return done.stdout


def seconds_of(options):
    """The release's time for each piece of work that `python -m benchmarks` does with these options."""
    with released() as folder:
        return json.loads(python(folder, "-m", "benchmarks", *options, "--ours-alone").splitlines()[-1])


def race(work, arguments):
    goal = 2 if timing.machine()["onednn_gain"] >= timing.LARGE_GAIN else 1
    with released() as folder:
        theirs, ours = (timing.timed(partial(python, own, *arguments))[0] for own in (folder, ROOT))
    return {"work": work, "ours_s": ours, "peer": "the release", "peer_s": theirs, "ratio": theirs / ours, "goal": goal}


def command(*words):
    with tempfile.TemporaryDirectory() as out:
        return race(f"mechfourier {' '.join(words)}", ["-m", "mechfourier", *words, "--out", f"{out}/run", "--force"])


def demo(share):
    yield command("demo")


def reports(share):
    """The two default commands, or with a share of the data the calls that they make."""
    for half, model in (("fourier", "gpt2-addition"), ("outliers", "google-bert/bert-base-uncased")):
        if share == 1:
            yield command(half, model)
        else:
            yield race(f"analyse_{half}, {share:.0%} of the data", ["-c", REPORT.format(half=half, share=share)])
