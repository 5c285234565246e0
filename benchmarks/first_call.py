"""The lens on a few problems against the best plain script, each as the first call of a process of its own."""

import json
import statistics
import subprocess
import sys

import torch

import mechfourier as mf
from benchmarks import peers
from benchmarks.timing import timed

SIZES = (16, 64)
RUNS = 3


def measure(who, size):
    """The seconds of the first call and of the second, and the answer. Imports are not counted on either side."""
    model, problems, lens = mf.load("gpt2-addition"), mf.addition().test[:size], mf.fourier_lens
    calls = {
        "ours": lambda: lens(model, problems).table["magnitude"].tolist(),
        "peer": lambda: peers.lens_by_hooks(model, problems).flatten().tolist(),
    }
    with torch.no_grad(), mf.options(progress=False):
        (first, answer), (second, _) = timed(calls[who]), timed(calls[who])
    return {"first": first, "second": second, "answer": answer}


def rows(share):
    for size in SIZES:
        runs = {"ours": [], "peer": []}
        for _ in range(max(1, round(share * RUNS))):
            for who, done in runs.items():  # In turns, since the machine's speed may drift.
                command = [sys.executable, "-m", "benchmarks.first_call", who, str(size)]
                done.append(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
        torch.testing.assert_close(runs["ours"][0]["answer"], runs["peer"][0]["answer"], rtol=1e-3, atol=1e-3)
        for call in ("first", "second"):
            ours, peer = (statistics.median(run[call] for run in done) for done in runs.values())
            work = f"lens, {size} problems, {call} call"
            yield {
                "work": work,
                "peer": "best plain script",
                "ours_s": ours,
                "peer_s": peer,
                "ratio": peer / ours,
                "goal": 1,
            }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
