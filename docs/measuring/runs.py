"""The commands behind the figures of the results page."""

import shlex
import time
from pathlib import Path

import mechfourier as mf
from mechfourier.cli.main import app

WIKITEXT = "--data {data}/wikitext2/valid.raw.txt"
PROTEINS = "--data {data}/proteins/uniprot200.fasta --max-tokens 256"
MASSIVE = "--data {out}/long-lines.txt --only massive,sinks,super_weights"
OPERANDS = "--only embeddings,operand_spectrum,probes,helix"

WITHOUT_TRAINING = {
    "bert": (
        f"outliers google-bert/bert-base-uncased {WIKITEXT} "
        "--counts {data}/word_counts/bert-base-uncased_wiki_word_counts.json --only outliers,damage,layer_damage,"
        "frequency,predicted_frequency,predicted_tags,attention_maps,attention,anisotropy,rare_and_frequent"
    ),
    "roberta": f"outliers FacebookAI/roberta-base {WIKITEXT} --sample 16 --only outliers",
    "roberta-pair": f"outliers FacebookAI/roberta-base {WIKITEXT} --sample 16 --dims 77,588 --only damage",
    "esm": f"outliers facebook/esm2_t6_8M_UR50D {PROTEINS} --only outliers",
    "bundled": (
        "fourier gpt2-addition --only lens,accuracy_by_layer,ablation,errors_without_low_mlp,"
        "errors_without_high_attn,single_pass,minimal_periods,steering,neurons,clusters"
    ),
    "bundled-score": "fourier gpt2-addition --task addition --limit 3419 --only score",
    "few-shot": "experiment few-shot",
    "gpt2-numbers": f"fourier openai-community/gpt2 {OPERANDS}",
    "pythia-numbers": f"fourier EleutherAI/pythia-160m {OPERANDS}",
    "roberta-numbers": "fourier FacebookAI/roberta-base --only embeddings",
    "pizza": "modular {models}/pizza.safetensors --only score",
    "clock": "modular {models}/clock.safetensors --only score",
    "gpt2": f"outliers openai-community/gpt2 {WIKITEXT} --sample 16 --only outliers",
    "gpt2-refit": f"outliers openai-community/gpt2 {WIKITEXT} --dims 266,64 --only predicted_frequency",
    "pythia": f"outliers EleutherAI/pythia-160m {WIKITEXT} --sample 16 --only outliers",
    "smollm2": f"outliers HuggingFaceTB/SmolLM2-135M {WIKITEXT} --sample 16 --only outliers",
    "minilm": f"outliers sentence-transformers/all-MiniLM-L6-v2 {WIKITEXT} --only outliers",
    "distilbert": f"outliers distilbert/distilbert-base-uncased {WIKITEXT} --only outliers",
    "gpt2-massive": f"outliers openai-community/gpt2 {MASSIVE}",
    "smollm2-massive": f"outliers HuggingFaceTB/SmolLM2-135M {MASSIVE}",
    "pythia-massive": f"outliers EleutherAI/pythia-160m {MASSIVE}",
    "t5-massive": f"outliers google/flan-t5-small {MASSIVE}",
    "modernbert-massive": f"outliers answerdotai/ModernBERT-base {MASSIVE}",
    "bundled-planes": "fourier gpt2-addition --only planes,lens_agreement",
    "smollm2-numbers": "fourier HuggingFaceTB/SmolLM2-135M --only operand_spectrum,probes,helix",
    "untuned": ("fourier HuggingFaceTB/SmolLM2-360M --only planes,plane_effects,tens_planes,tens_plane_effects"),
    "wav2vec2": "experiment wav2vec2 --data {data}/librispeech",
    "vit": "experiment vit --data {data}/imagenet200 --dims 759,187",
}
WITH_TRAINING = {
    "mnli": "experiment mnli --data {data}/glue --dims 308,381",
    "glue": "experiment glue --data {data}/glue --dims 308,381",
    "cifar100": "experiment cifar --data {data}/cifar100 --dims 759,187",
    "cifar10": "experiment cifar --data {data}/cifar10 --dims 759,187",
    "short-format": "experiment short-format --seed 1",
    "multiplication": "experiment multiplication --seed 1",
}
COMMANDS = WITHOUT_TRAINING | WITH_TRAINING
_COST = "cpu-seconds.txt"


class Run(dict):
    """A finished command's results by name, and the CPU seconds that it took."""

    def __init__(self, folder: Path) -> None:
        results = folder / "results" if folder.name in WITH_TRAINING else folder
        super().__init__({path.stem: mf.load_result(path) for path in results.glob("*.safetensors")})
        self.seconds = float((folder / _COST).read_text())


def finished(out: Path) -> dict[str, Run]:
    return {name: Run(out / name) for name in COMMANDS if (out / name / _COST).exists()}


def run(name: str, shared: Path, out: Path) -> None:
    """Run one command, unless it has finished before."""
    if (out / name / _COST).exists():
        return
    _write_long_lines(shared / "data/wikitext2/test.raw.txt", out / "long-lines.txt")
    places = {"data": shared / "data", "models": shared / "models/modular-addition", "out": out}
    arguments, start = [word.format(**places) for word in shlex.split(COMMANDS[name])], time.process_time()
    app([*arguments, "--out", str(out / name), "--force"], standalone_mode=False)
    (out / name / _COST).write_text(f"{time.process_time() - start:.0f}")


def _write_long_lines(source: Path, target: Path) -> None:
    """The first 40 words of each of the first eight long lines, so that each is one piece."""
    lines = [line.split()[:40] for line in source.read_text(encoding="utf-8").splitlines() if len(line) > 500]
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text("\n".join(map(" ".join, lines[:8])), encoding="utf-8")
