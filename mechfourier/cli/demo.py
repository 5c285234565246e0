"""The command that shows both halves of the toolkit."""

import gc
from collections.abc import Callable

import mechfourier as mf
from mechfourier.cli.shared import AsJson, Device, Force, Out, Seed, deliver, destination
from mechfourier.core.options import progress

_STEPS = 6
_TITLE = "GPT-2 adds with Fourier features; BERT leans on outlier dimensions"

Announce = Callable[[str], None]


def demo(out: Out = None, as_json: AsJson = False, device: Device = None, seed: Seed = 0, force: Force = False) -> None:
    """Watch GPT-2 add with Fourier features, and BERT break without two dimensions."""
    target = destination(out, "demo", force)
    with progress(None, "Starting", delay=0, total=_STEPS, bar_format="Step {n} of {total} [{elapsed}] {desc}") as bar:

        def announce(step: str) -> None:
            bar.n += 1
            bar.set_description_str(step)

        results = _fourier_half(announce, device, seed)
        gc.collect()  # A hooked model holds cycles, so GPT-2 would otherwise stay in memory beside BERT.
        results |= _outlier_half(announce, device, seed)
    deliver(mf.Report(results, title=_TITLE), target, as_json)


def _fourier_half(announce: Announce, device: str | None, seed: int) -> dict[str, "mf.Result"]:
    announce("Loading GPT-2. The first run downloads 550 MB.")
    model, problems = mf.load("gpt2-addition", device=device), mf.addition().test[:256]
    announce("Reading its layers in Fourier space.")
    lens = mf.fourier_lens(model, problems)
    reconstruction = mf.fourier.reconstruct(model, mf.Problems(["Put together 15 and 93. Answer:"], [108]))
    announce("Removing the long periods, beside 57 random changes.")
    ablation = mf.ablate(model, problems, filters={"low": mf.high_pass()}, seed=seed)
    return {"lens": lens, "accuracy_by_layer": lens.by_layer, "reconstruction": reconstruction, "ablation": ablation}


def _outlier_half(announce: Announce, device: str | None, seed: int) -> dict[str, "mf.Result"]:
    announce("Loading BERT. The first run downloads 440 MB.")
    model, texts = mf.load("google-bert/bert-base-uncased", device=device), mf.sample_texts()
    announce("Looking for the dimensions that it cannot lose.")
    found = mf.find_outliers(model, texts, seed=seed)
    if not found.dims:
        return {"outliers": found}
    announce("Removing them together.")  # Each has just been set against random dimensions.
    return {"outliers": found, "damage": mf.outliers.dim_damage(model, texts, found.dims, controls=0, seed=seed)}
