"""The command that shows both halves of the toolkit."""

import gc
from collections.abc import Callable

import mechfourier as mf
from mechfourier.cli.shared import Common, Out, delivering, destination
from mechfourier.core.options import steps
from mechfourier.experiments import Results

_STEPS = 6
_TITLE = "GPT-2 adds with Fourier features; BERT leans on outlier dimensions"

Announce = Callable[[str], None]


def demo(common: Common, out: Out = None) -> None:
    """Watch GPT-2 add with Fourier features, and BERT break without two dimensions."""
    with delivering(destination(out, "demo", common.force), common.as_json) as output, steps(_STEPS) as announce:
        output.add_each(_TITLE, _fourier_half(announce, common.device, common.seed))
        gc.collect()  # A hooked model holds cycles, so GPT-2 would otherwise stay in memory beside BERT.
        output.add_each(_TITLE, _outlier_half(announce, common.device, common.seed))


def _fourier_half(announce: Announce, device: str | None, seed: int) -> Results:
    announce("Loading GPT-2. The first run downloads 550 MB.")
    model, problems = mf.load("gpt2-addition", device=device), mf.addition().test[:256]
    announce("Reading its layers in Fourier space.")
    lens = mf.fourier_lens(model, problems)
    yield "lens", lens
    yield "accuracy_by_layer", lens.by_layer
    yield "reconstruction", mf.fourier.reconstruct(model, mf.Problems(["Put together 15 and 93. Answer:"], [108]))
    announce("Removing the long periods, beside random changes.")
    yield "ablation", mf.ablate(model, problems, filters={"low": mf.high_pass()}, seed=seed)


def _outlier_half(announce: Announce, device: str | None, seed: int) -> Results:
    announce("Loading BERT. The first run downloads 440 MB.")
    model, texts = mf.load("google-bert/bert-base-uncased", device=device), mf.sample_texts()
    announce("Looking for the dimensions that it cannot lose.")
    found = mf.find_outliers(model, texts, seed=seed)
    yield "outliers", found
    if found.dims:
        announce("Removing them together.")  # Each has just been set against random dimensions.
        yield "damage", mf.outliers.dim_damage(model, texts, found.dims, controls=0, seed=seed)
