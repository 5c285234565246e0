"""The default ablation, with 19 draws of three controls, against the first release's with three draws of two."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

FIRST_RELEASE = "27a1e59783085677668ee18f9dc60446b80ccb7e"
ROOT = Path(__file__).parents[1]
SCRIPT = """
import json, sys, time
import mechfourier as mf

model, problems, ablate = mf.load("gpt2-addition"), mf.addition().test[: int(sys.argv[1])], mf.ablate
start = time.perf_counter()
losses = ablate(model, problems).table["loss"].tolist()
print(json.dumps([time.perf_counter() - start, losses]))
"""


def measure(package_folder, size):
    settings = {"cwd": package_folder, "env": os.environ | {"PYTHONPATH": str(package_folder)}}
    done = subprocess.run([sys.executable, "-c", SCRIPT, str(size)], capture_output=True, check=True, **settings)
    return json.loads(done.stdout)


def rows(share):
    size = max(8, int(share * 256))
    archive = subprocess.run(
        ["git", "archive", FIRST_RELEASE, "mechfourier"], cwd=ROOT, capture_output=True, check=True
    )
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
        (theirs, wanted), (ours, losses) = measure(folder, size), measure(ROOT, size)
    if max(abs(loss - other) for loss, other in zip(losses, wanted, strict=True)) > 1e-3:
        raise SystemExit(f"The ablation's losses are {losses}, but the first release's are {wanted}.")
    work, peer = f"default ablation, {size} problems", "the first release, with three draws"
    yield {"work": work, "peer": peer, "ours_s": ours, "peer_s": theirs, "time_ratio": ours / theirs, "at_most": 2}
