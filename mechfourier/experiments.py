"""The papers' experiments, each at a size that answers its question on a laptop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import mechfourier as mf
from mechfourier.core.errors import InputError
from mechfourier.core.options import steps

Results = Iterator[tuple[str, "mf.Result"]]
"""Each with its name, as soon as it is finished."""

_ANALYSED_PROBLEMS = 256
_LENS_PROBLEMS = 512
_EMERGENCE_PIECES = 1024
_LARGEST_NARROW_NUMBER = 520
_LAST_DIGIT = (2, 2.5, 10 / 3, 5, 10)
_GLUE_TRAINING, _GLUE_SCORED, _LAYER_EXAMPLES = 6000, 1043, 256
_BERT = "google-bert/bert-base-uncased"
_VIT = "google/vit-base-patch16-224"


@dataclass(frozen=True)
class Setup:
    """What one run of an experiment is given. Training jobs make folders of their own inside `folder`."""

    folder: Path
    model: str
    data: Path
    dims: list[int] | None
    seeds: range
    force: bool
    device: str | None
    device_map: Any

    @property
    def job(self) -> dict[str, Any]:
        return {"device": self.device, "force": self.force}

    def load(self) -> Any:
        return mf.load(self.model, device=self.device, device_map=self.device_map)


@dataclass(frozen=True)
class Experiment:
    """One row of the list.

    Attributes:
        question: What it finds out.
        run: From its setup to the report's results.
        minutes: About how long one core takes.
        model: The hub name that it starts from, or "" if it builds its own.
        data: What --data must hold, or "" if it needs none.
        seeds: How many runs it makes by default, or 0 if it trains nothing.
        takes_dims: Whether the user may choose the dimensions that it removes.
    """

    question: str
    run: Callable[[Setup], Results]
    minutes: int
    model: str = ""
    data: str = ""
    seeds: int = 0
    takes_dims: bool = False


def _train_each(task: "mf.data.Task", runs: Mapping[Path, Mapping[str, Any]], **shared: Any) -> "mf.Result":
    """Train a model into each folder by its own settings and the shared ones, and return their learning curves."""
    with steps(len(runs)) as announce:
        for folder, own in runs.items():
            announce(folder.name)
            mf.train(folder, task, **own, **shared)
    return mf.training.learning_curves(*runs)


def presets_compared(root: Path, task: "mf.data.Task", presets: Sequence[str], seeds: range, **shared: Any) -> Results:
    """A run of each preset for each seed, and the lenses of the first seed's models."""
    runs = {root / f"{preset}-seed-{seed}": {"preset": preset, "seed": seed} for seed in seeds for preset in presets}
    yield "training", _train_each(task, runs, **shared)
    first_runs = dict(zip(presets, runs, strict=False))
    yield "comparison", mf.fourier.compare(first_runs, task.test[:_LENS_PROBLEMS], device=shared["device"])


def _embeddings(setup: Setup) -> Results:
    presets = ("narrow-scratch", "narrow-frozen-embeddings", "narrow-shuffled-embeddings")
    return presets_compared(setup.folder, mf.addition(), presets, setup.seeds, model=setup.model, **setup.job)


def _train_and_ablate(
    setup: Setup, task: "mf.data.Task", filters: dict[str, "mf.fourier.Filter"] | None = None, **recipe: Any
) -> Results:
    """A model for each seed, and the lens and the ablation table of the first."""
    runs = {setup.folder / f"seed-{seed}": {"seed": seed} for seed in setup.seeds}
    curves = _train_each(task, runs, model=setup.model, **recipe, **setup.job)
    model, problems = mf.load(next(iter(runs)), device=setup.device), task.test[:_ANALYSED_PROBLEMS]
    yield "score", mf.evaluate(model, task.test)
    yield "training", curves
    yield "lens", mf.fourier_lens(model, problems)
    yield "ablation", mf.ablate(model, problems, filters=filters, seed=setup.seeds[0])


def _short_format(setup: Setup) -> Results:
    # These prompts open with an operand, and GPT-2 turns its first token into an attention sink.
    return _train_and_ablate(setup, mf.addition(templates="{a},{b}+"), steps=1200, prepend_bos=True)


def _multiplication(setup: Setup) -> Results:
    task = mf.multiplication(max_product=_LARGEST_NARROW_NUMBER, templates="{a}*{b}=")
    # The whole high band has more directions than a narrow model has, so the last digit's periods stand in for it.
    sites = {"both": ("attn", "mlp"), "attention": ("attn",), "MLP": ("mlp",)}
    filters = {f"low, {name}": mf.high_pass(sites=site) for name, site in sites.items()}
    filters |= {f"last digit, {name}": mf.remove_periods(_LAST_DIGIT, sites=site) for name, site in sites.items()}
    # There are few pairs, and with the preset's weight decay the model does far worse on unseen ones.
    return _train_and_ablate(setup, task, filters, preset="narrow-frozen-embeddings", group_size=2, weight_decay=3.0)


def _few_shot(setup: Setup) -> Results:
    model = setup.load()
    tasks = {
        "errors": mf.addition(templates="{a} + {b} ="),
        "two_digit_errors": mf.addition(operands=range(10, 100), templates="{a} + {b} ="),
    }
    for name, task in tasks.items():
        yield name, mf.fourier.error_analysis(model, task.few_shot(4, seed=setup.seeds.start).test[:_LENS_PROBLEMS])


def _schemes(setup: Setup) -> Results:
    import pandas as pd  # --help should not wait for it.

    recipe = {"preset": "narrow", "tokenizer": setup.model, **setup.job}
    matched = []
    for seed in setup.seeds:
        compared = mf.training.pretrain(setup.data, setup.folder / f"seed-{seed}", seed=seed, **recipe)
        matched.append(compared.matched)
        yield f"seed_{seed}", replace(compared, matched=pd.concat(matched, ignore_index=True))  # The seeds so far.
    first = setup.folder / f"seed-{setup.seeds[0]}"
    emergence = mf.training.emergence(
        first / "SENTENCE",
        first / "corpus/held-out.txt",
        setup.folder / "emergence",
        sample=_EMERGENCE_PIECES,
        seed=setup.seeds[0],
        **setup.job,
    )
    yield "emergence", emergence


def _glue(names: Sequence[str], setup: Setup, **options: Any) -> Results:
    from mechfourier.models.products import is_fast_at_bf16

    tasks = [mf.data.glue(name, setup.data).sample(_GLUE_TRAINING, _GLUE_SCORED) for name in names]
    bf16 = is_fast_at_bf16(setup.device)
    settings = mf.training.FineTuning(epochs=1, batch_size=16, learning_rate=5e-5, checkpoint_steps=100, bf16=bf16)
    return _finetune_and_remove(setup, tasks, setup.dims, settings=settings, **options)


def _cifar(setup: Setup) -> Results:
    task, dims = mf.data.folder_task(setup.data), setup.dims or _flagged(setup.load())[:2]
    return _finetune_and_remove(setup, [task], dims, settings=mf.training.FineTuning(head_only=True))


def _finetune_and_remove(setup: Setup, tasks: list[Any], dims: list[int] | None, **options: Any) -> Results:
    options |= {"dims": dims, "seeds": setup.seeds, **setup.job}
    yield "removal", mf.training.finetune_and_remove(setup.model, tasks, setup.folder / "runs", **options)


def _flagged(model: Any) -> list[int]:
    """The dimensions whose gain or bias lies far out in at least half the layers, those with most layers first."""
    weights = mf.outliers.norm_weights(model)
    rules = weights.rules[2 * weights.rules["either_layers"] >= weights.table["layer"].nunique()]
    if rules.empty:
        raise InputError("No gain or bias lies far out in half the layers of this model, so there is no candidate.")
    return rules.sort_values("either_layers", ascending=False, kind="stable")["dim"].tolist()


def _vit(setup: Setup) -> Results:
    images, model = mf.read_images(setup.data), setup.load()
    flagged = _flagged(model)
    yield "candidates", mf.sweep(model, images, {str(dim): mf.zero_dims(dim) for dim in flagged}, controls=0)
    # The weights chose these, and not the images, so all the images can test them.
    yield "removal", mf.outliers.dim_damage(model, images, setup.dims or flagged[:2])
    yield "weights", mf.outliers.norm_weights(model)


def _wav2vec2(setup: Setup) -> Results:
    clips = mf.read_audio(setup.data)
    yield "outliers", mf.find_outliers(setup.load(), clips, sample=None, seed=setup.seeds.start)


_GPT2 = "openai-community/gpt2"
EXPERIMENTS = {
    "embeddings": Experiment(
        "Do pre-trained number embeddings teach a small model to add?", _embeddings, 15, _GPT2, seeds=3
    ),
    "short-format": Experiment(
        "Does the format a,b+ give the same Fourier features?", _short_format, 12, _GPT2, seeds=1
    ),
    "multiplication": Experiment("Does multiplication use them too?", _multiplication, 3, _GPT2, seeds=3),
    "few-shot": Experiment(
        "Are an untuned model's errors multiples of 10?", _few_shot, 3, "HuggingFaceTB/SmolLM2-360M"
    ),
    "schemes": Experiment(
        "Do outliers grow in pre-training, and does token frequency cause them?",
        _schemes,
        28,
        _BERT,
        data="a text file or folder of about two megabytes",
        seeds=3,
    ),
    "mnli": Experiment(
        "Does an encoder that is fine-tuned on MNLI still need its outliers, and in which layers?",
        partial(_glue, ["MNLI"], by_layer=_LAYER_EXAMPLES),
        68,
        _BERT,
        data="GLUE's folder",
        seeds=3,
        takes_dims=True,
    ),
    "glue": Experiment(
        "Does it on SST-2, CoLA and MRPC?",
        partial(_glue, ["SST-2", "CoLA", "MRPC"]),
        29,
        _BERT,
        data="GLUE's folder",
        seeds=1,
        takes_dims=True,
    ),
    "cifar": Experiment(
        "Does an image classifier need them?",
        _cifar,
        37,
        _VIT,
        data="a folder with train and test folders of images",
        seeds=1,
        takes_dims=True,
    ),
    "vit": Experiment(
        "Which of ViT's odd gains and biases matter?", _vit, 47, _VIT, data="a folder of images", takes_dims=True
    ),
    "wav2vec2": Experiment(
        "Has a speech model outliers?", _wav2vec2, 3, "facebook/wav2vec2-base-960h", data="a folder of audio clips"
    ),
}
