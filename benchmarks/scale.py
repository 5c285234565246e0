"""Time and peak memory at ten times the data, the vocabulary and the text's length. Each has a process of its own."""

import gc
import json
import statistics
import sys
import threading
import time
import timeit
from functools import partial

import psutil
import transformers

import mechfourier as mf
from benchmarks.release import ROOT, python


def on_problems(analysis, size):
    return partial(analysis, mf.load("gpt2-addition"), mf.addition().test[:size])


def frequency_correlation(size):
    model, texts = mf.load("google-bert/bert-base-uncased"), (mf.sample_texts() * 10)[:size]
    return partial(mf.outliers.frequency_correlation, model, texts, [308, 381], mf.count_tokens(model, texts))


def attention_correlation(size):
    model, texts = mf.load("google-bert/bert-base-uncased"), (mf.sample_texts() * 10)[:size]
    return partial(mf.outliers.attention_correlation, model, texts, [308, 381])


def on_one_text(analysis, *, vocabulary=2_000, length=2_048):
    """A random Llama that is so small that its logits and its attention are all that take room."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    text = " the of and to in" * (length // 5)  # Its tokens are among the first thousand.
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=vocabulary, max_position_embeddings=16_384, **sizes)
    tokenizer.pad_token = "!"
    model = mf.load(transformers.LlamaForCausalLM(config), tokenizer=tokenizer, prepend_bos=False)
    return partial(analysis, model, [text], max_tokens=length)


# For each piece of work: its size, whether a share applies to that, and how to set it up at a size.
WORK = {
    "lens, by problems": (340, True, partial(on_problems, mf.fourier_lens)),
    "ablation, by problems": (340, True, partial(on_problems, partial(mf.ablate, controls=0))),
    "frequency correlation, by texts": (24, True, frequency_correlation),
    "attention correlation, by texts": (24, True, attention_correlation),
    "evaluate, by vocabulary": (15_000, False, lambda size: on_one_text(mf.evaluate, vocabulary=size)),
    "evaluate, by length": (1_600, False, lambda size: on_one_text(mf.evaluate, length=size)),
    "attention sinks, by length": (1_600, False, lambda size: on_one_text(mf.outliers.attention_sinks, length=size)),
}


def measure(run):
    """Seconds, and the peak resident size. That is sampled, since loading sets the process's high-water mark."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            peak[0] = max(peak[0], psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    run()
    done.set()
    return time.perf_counter() - start, peak[0]


def at_both_sizes(name, size):
    set_up, found = WORK[name][2], []
    for own in (size, 10 * size):
        gc.collect()  # A hooked model holds cycles.
        run = set_up(own)
        if not found:
            run()
        found.append(measure(run))
        del run
    return found


def rows(share):
    for name, (whole, shrinks, _) in WORK.items():
        size = max(2, int(share * whole)) if shrinks else whole
        printed = python(ROOT, "-m", "benchmarks.scale", name, str(size))
        (seconds, memory), (more_seconds, more_memory) = json.loads(printed.splitlines()[-1])
        yield {
            "work": name,
            "size": size,
            "seconds": seconds,
            "at_ten_times_s": more_seconds,
            "peak_mb": round(memory / 1e6),
            "at_ten_times_mb": round(more_memory / 1e6),
        }


def start_up(share):
    for name, arguments in (
        ("import mechfourier", ["-c", "import mechfourier"]),
        ("mechfourier --help", ["-m", "mechfourier", "--help"]),
    ):
        run = partial(python, ROOT, *arguments)
        yield {"command": name, "median_of_5_s": statistics.median(timeit.repeat(run, number=1, repeat=5))}


if __name__ == "__main__":
    print(json.dumps(at_both_sizes(sys.argv[1], int(sys.argv[2]))))
