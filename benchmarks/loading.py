"""`mf.load` against TransformerLens's own loading of GPT-2, in CPU time. Each run is a process of its own."""

import json
import statistics
import subprocess
import sys
import time
from importlib import metadata

GOAL = 1.2
RUNS = 5


def boot_gpt2():
    if metadata.version("transformer-lens").startswith("3."):
        from transformer_lens import HookedTransformer

        return lambda: HookedTransformer.from_pretrained_no_processing("gpt2")
    from transformer_lens.model_bridge import TransformerBridge

    return lambda: TransformerBridge.boot_transformers("openai-community/gpt2")


def load_addition():
    boot_gpt2()  # The same imports, which would otherwise count as a part of the call.
    import mechfourier as mf

    return lambda: mf.load("gpt2-addition")


LOADERS = {"ours": load_addition, "peer": boot_gpt2}


def measure(name):
    """The CPU seconds from the start of the process until the model is loaded, and those of the call alone."""
    load = LOADERS[name]()
    imported = time.process_time()
    load()
    loaded = time.process_time()
    return {"with imports": loaded, "the call alone": loaded - imported}


def rows(share):
    runs = {name: [] for name in LOADERS}
    for _ in range(max(1, round(share * RUNS))):
        for name, done in runs.items():  # In turns, since the machine's speed may drift.
            run = subprocess.run([sys.executable, "-m", "benchmarks.loading", name], capture_output=True, check=True)
            done.append(json.loads(run.stdout.splitlines()[-1]))
    for span in runs["ours"][0]:
        ours, peer = (statistics.median(run[span] for run in runs[name]) for name in ("ours", "peer"))
        yield {
            "work": f"load, {span}",
            "peer": "TransformerLens booting GPT-2",
            "ours_cpu_s": ours,
            "peer_cpu_s": peer,
            "time_ratio": ours / peer,
            "at_most": GOAL,
        }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
