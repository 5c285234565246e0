"""Time and peak memory at ten times the data. Each size runs in a process of its own."""

import json
import statistics
import subprocess
import sys
import threading
import time
import timeit
from functools import partial

import psutil

SIZES = {"lens": 340, "ablation": 340, "frequency correlation": 24, "attention correlation": 24}


def measure(name, size):
    import mechfourier as mf

    if name in ("lens", "ablation"):
        model, data = mf.load("gpt2-addition"), mf.addition().test
        run = {"lens": mf.fourier_lens, "ablation": lambda *arguments: mf.ablate(*arguments, controls=0)}[name]
    else:
        model, data = mf.load("google-bert/bert-base-uncased"), mf.sample_texts() * 10
        extra = [mf.count_tokens(model, data)] if name.startswith("frequency") else []
        analysis = getattr(mf.outliers, name.replace(" ", "_"))
        run = lambda *arguments: analysis(*arguments, [308, 381], *extra)  # noqa: E731
    assert size <= len(data)
    run(model, data[:8])
    # Sampled, because the process's own high-water mark is set while the model loads.
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            peak[0] = max(peak[0], psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    run(model, data[:size])
    done.set()
    return time.perf_counter() - start, peak[0]


def rows(share):
    for name, whole in SIZES.items():
        size = max(2, int(share * whole))
        command = [sys.executable, "-m", "benchmarks.scale", name]
        runs = [subprocess.run([*command, str(n)], capture_output=True, check=True) for n in (size, 10 * size)]
        (seconds, memory), (more_seconds, more_memory) = (json.loads(run.stdout) for run in runs)
        yield {
            "work": name,
            "size": size,
            "seconds": seconds,
            "time_ratio": more_seconds / seconds,
            "peak_mb": round(memory / 1e6),
            "memory_ratio": more_memory / memory,
        }


def start_up():
    for name, arguments in (
        ("import mechfourier", ["-c", "import mechfourier"]),
        ("mechfourier --help", ["-m", "mechfourier", "--help"]),
    ):
        run = partial(subprocess.run, [sys.executable, *arguments], capture_output=True, check=True)
        yield {"command": name, "median_of_5_s": statistics.median(timeit.repeat(run, number=1, repeat=5))}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
