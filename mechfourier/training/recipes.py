"""Settings for training a model on arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import PurePath
from typing import Any, TypeVar

from mechfourier.core.errors import InputError, check_at_least, check_choice, check_count

REGIMES = ("lora", "full", "scratch", "frozen-embeddings", "shuffled-embeddings")
NARROW_HEADS = 4
GROKKING = "grokking"
"""The one preset that is no `Recipe`. Its settings are those of `Grokking`."""

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a training run, apart from its problems.

    Attributes:
        model: A hub name or folder. From scratch, it gives the architecture, tokenizer and any frozen embeddings.
        task: The task to train on when none is passed.
        regime: "lora", "full", "scratch", "frozen-embeddings" (from scratch, but with `model`'s token embeddings), or
            its control "shuffled-embeddings" (the same rows, shuffled among the numbers).
        steps: Optimizer steps. Give this or `epochs`.
        epochs: Passes over the training problems.
        batch_size: Problems in a step, over all processes.
        group_size: Above 1, train on every phrasing and order of each training pair, in groups of this size that
            share all before their second operand. A batch then has far fewer distinct tokens.
        optimizer: "adamw", or "muon" for LoRA.
        learning_rate: The peak rate.
        warmup_steps: Steps of linear warm-up.
        decay_share: The share of the run, at its end, over which the rate falls to zero.
        rank: LoRA's rank, and its alpha.
        layers: From scratch, the number of blocks if not `model`'s own.
        dropout: Keep the model's dropout on.
        prepend_bos: Start prompts with a BOS token. By default, do as the tokenizer does.
        half: Save the weights in fp16. The final scores are those of the rounded weights.
        checkpoint_steps: Validate and save this often.
        keep_checkpoints: Keep only the last so many. By default, keep all.
        seed: Fixes the initialisation and the order of the problems.
        width: From scratch, build a narrow adder of this width in place of `model`'s architecture. Its vocabulary is
            `model`'s single-token numbers, and it reads only a prompt's numbers and its "=" or ":".
        decay: The shape of the rate's fall: "linear" or "cosine".
        weight_decay: AdamW's weight decay, which spares biases and norms.
        beta2: The decay of AdamW's second moment.
    """

    model: str = "openai-community/gpt2"
    task: str = "addition"
    regime: str = "lora"
    steps: int | None = 2000
    epochs: int | None = None
    batch_size: int = 64
    group_size: int = 4
    optimizer: str = "muon"
    learning_rate: float = 4e-3
    warmup_steps: int = 20
    decay_share: float = 0.7
    rank: int = 16
    layers: int | None = None
    dropout: bool = False
    prepend_bos: bool | None = None
    half: bool = False
    checkpoint_steps: int = 100
    keep_checkpoints: int | None = None
    seed: int = 0
    width: int | None = None
    decay: str = "linear"
    weight_decay: float = 0.0
    beta2: float = 0.999

    def __post_init__(self) -> None:
        check_choice("regime", self.regime, REGIMES)
        check_choice("optimizer", self.optimizer, ("adamw", "muon"))
        check_choice("decay", self.decay, ("linear", "cosine"))
        if (self.steps is None) == (self.epochs is None):
            raise InputError("Give the run's length as steps= or as epochs=, and not both.")
        check_counts(self, steps=1, epochs=1, batch_size=1, group_size=1, warmup_steps=0, rank=1, layers=1, width=1)
        check_counts(self, checkpoint_steps=1, keep_checkpoints=0, seed=0)
        check_rates(self, "learning_rate", "weight_decay")
        check_shares(self, "beta2")
        if self.batch_size % self.group_size:
            raise InputError(f"batch_size={self.batch_size} must be a multiple of group_size={self.group_size}.")
        if not (self.learning_rate > 0 and 0 <= self.decay_share <= 1):
            raise InputError("learning_rate must be above 0, and decay_share between 0 and 1.")
        if self.optimizer == "muon" and (self.weight_decay, self.beta2) != (Recipe.weight_decay, Recipe.beta2):
            raise InputError("weight_decay= and beta2= are AdamW's. Leave them out, or use optimizer='adamw'.")
        if self.optimizer == "muon" and self.regime != "lora":
            raise InputError(f"Muon trains LoRA factors only. Use optimizer='adamw' with regime={self.regime!r}.")
        for name in ("layers", "width"):
            if getattr(self, name) is not None and self.regime in ("lora", "full"):
                raise InputError(f"{name}= sizes a new model, but regime={self.regime!r} starts from a trained one.")
        if self.width is not None and self.width % NARROW_HEADS:
            raise InputError(f"width={self.width} must be a multiple of {NARROW_HEADS}, the number of heads.")


def check_counts(settings: object, **minimums: int) -> None:
    """Check that each named field is None, or a whole number of at least its minimum."""
    for name, minimum in minimums.items():
        if (value := getattr(settings, name)) is not None:
            check_count(name, value, minimum)


def check_rates(settings: object, *names: str) -> None:
    """Check that each named field is None, or a finite number that is not negative."""
    for name in names:
        if (value := getattr(settings, name)) is not None:
            check_at_least(name, value, 0)


def check_shares(settings: object, *names: str) -> None:
    for name in names:
        if not 0 <= (value := getattr(settings, name)) < 1:
            raise InputError(f"{name}={value} must be at least 0 and below 1.")


_PAPER = Recipe(
    model="openai-community/gpt2-xl",
    regime="full",
    steps=None,
    epochs=50,
    batch_size=16,
    group_size=1,
    optimizer="adamw",
    learning_rate=1e-5,
    warmup_steps=0,
    decay_share=1.0,
    dropout=True,
    checkpoint_steps=2000,
    keep_checkpoints=2,
)
_SMALL = Recipe(
    regime="scratch", layers=2, steps=1000, optimizer="adamw", learning_rate=3e-4, warmup_steps=50, keep_checkpoints=2
)
_NARROW = Recipe(
    regime="scratch",
    width=128,
    layers=2,
    batch_size=256,
    group_size=1,
    optimizer="adamw",
    learning_rate=2e-3,
    warmup_steps=100,
    decay_share=0.95,
    decay="cosine",
    weight_decay=0.01,
    beta2=0.98,
)

PRESETS = {
    "lora": Recipe(),
    "gpt2-addition": Recipe(half=True),
    "paper-addition": _PAPER,
    "paper-multiplication": replace(_PAPER, task="multiplication", epochs=25, learning_rate=1e-4),
    "paper-scratch": replace(_PAPER, regime="scratch"),
    "paper-frozen-embeddings": replace(_PAPER, model="openai-community/gpt2", regime="frozen-embeddings"),
    "small-scratch": _SMALL,
    "small-frozen-embeddings": replace(_SMALL, regime="frozen-embeddings"),
    "narrow-scratch": _NARROW,
    "narrow-frozen-embeddings": replace(_NARROW, regime="frozen-embeddings"),
    "narrow-shuffled-embeddings": replace(_NARROW, regime="shuffled-embeddings"),
}


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A dataclass of settings with some fields changed, after checking their names and types."""
    kinds: dict[str, Any] = {field.name: field.type for field in fields(settings)}  # type: ignore[arg-type]
    changes = {name: str(value) if isinstance(value, PurePath) else value for name, value in changes.items()}
    for name, value in changes.items():
        check_choice("setting", name, kinds)
        kind = kinds[name]
        accepted = kind | int if issubclass(float, kind) else kind
        if not isinstance(value, accepted):
            raise InputError(f"{name}={value!r} must be of type {getattr(kind, '__name__', kind)}.")
    return replace(settings, **changes)  # type: ignore[type-var]


def make_recipe(preset: str, changes: Mapping[str, Any]) -> Recipe:
    """A preset with these changes, and with those that they imply."""
    check_choice("preset", preset, [*PRESETS, GROKKING])
    if preset == GROKKING:
        raise InputError("The grokking preset trains no language model, so it cannot be compared with the others.")
    implied: dict[str, Any] = {}
    if "steps" in changes or "epochs" in changes:
        implied |= {"steps": None, "epochs": None}
    if PRESETS[preset].optimizer == "muon" and changes.get("regime", "lora") != "lora":
        implied |= {"optimizer": "adamw", "learning_rate": 1e-4}
    return changed(PRESETS[preset], {**implied, **changes})
