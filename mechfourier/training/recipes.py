"""Settings for training a model on arithmetic."""

from dataclasses import dataclass, fields, replace
from pathlib import PurePath
from typing import Any

from mechfourier.core.errors import InputError, check_choice, check_count

REGIMES = ("lora", "full", "scratch", "frozen-embeddings")


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a training run, apart from its problems.

    Attributes:
        model: A hub name or folder. From scratch, it gives the architecture, tokenizer and any frozen embeddings.
        task: The task to train on when none is passed.
        regime: "lora", "full", "scratch" or "frozen-embeddings" (from scratch, but with `model`'s token embeddings).
        steps: Optimizer steps. Give this or `epochs`.
        epochs: Passes over the training problems.
        batch_size: Problems in a step, over all processes.
        group_size: Above 1, train on every phrasing and order of each training pair, in groups of this size that
            share all before their second operand. A batch then has far fewer distinct tokens.
        optimizer: "adamw", or "muon" for LoRA.
        learning_rate: The peak rate.
        warmup_steps: Steps of linear warm-up.
        decay_share: The share of the run, at its end, over which the rate falls linearly to zero.
        rank: LoRA's rank, and its alpha.
        layers: From scratch, the number of blocks if not `model`'s own.
        dropout: Keep the model's dropout on.
        prepend_bos: Start prompts with a BOS token. By default, do as the tokenizer does.
        half: Save the weights in fp16. The final scores are those of the rounded weights.
        checkpoint_steps: Validate and save this often.
        keep_checkpoints: Keep only the last so many. By default, keep all.
        seed: Fixes the initialisation and the order of the problems.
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

    def __post_init__(self) -> None:
        check_choice("regime", self.regime, REGIMES)
        check_choice("optimizer", self.optimizer, ("adamw", "muon"))
        if (self.steps is None) == (self.epochs is None):
            raise InputError("Give the run's length as steps= or as epochs=, and not both.")
        for name in ("steps", "epochs", "batch_size", "group_size", "rank", "layers", "checkpoint_steps"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.batch_size % self.group_size:
            raise InputError(f"batch_size={self.batch_size} must be a multiple of group_size={self.group_size}.")
        if not (self.learning_rate > 0 and 0 <= self.decay_share <= 1):
            raise InputError("learning_rate must be above 0, and decay_share between 0 and 1.")
        if self.optimizer == "muon" and self.regime != "lora":
            raise InputError(f"Muon trains LoRA factors only. Use optimizer='adamw' with regime={self.regime!r}.")
        if self.layers is not None and self.regime in ("lora", "full"):
            raise InputError(f"layers= sizes a new model, but regime={self.regime!r} starts from a trained one.")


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

PRESETS = {
    "lora": Recipe(),
    "gpt2-addition": Recipe(half=True),
    "paper-addition": _PAPER,
    "paper-multiplication": replace(_PAPER, task="multiplication", epochs=25, learning_rate=1e-4),
    "paper-scratch": replace(_PAPER, regime="scratch"),
    "paper-frozen-embeddings": replace(_PAPER, model="openai-community/gpt2", regime="frozen-embeddings"),
    "small-scratch": _SMALL,
    "small-frozen-embeddings": replace(_SMALL, regime="frozen-embeddings"),
}


def changed(presets: dict[str, Any], preset: str, changes: dict[str, Any]) -> Any:
    check_choice("preset", preset, presets)
    kinds = {field.name: field.type for field in fields(presets[preset])}
    changes = {name: str(value) if isinstance(value, PurePath) else value for name, value in changes.items()}
    for name, value in changes.items():
        check_choice("setting", name, kinds)
        kind: Any = kinds[name]
        if not isinstance(value, kind) and not (isinstance(value, int) and isinstance(0.5, kind)):
            raise InputError(f"{name}={value!r} must be of type {getattr(kind, '__name__', kind)}.")
    return replace(presets[preset], **changes)


def make_recipe(preset: str, changes: dict[str, Any]) -> Recipe:
    check_choice("preset", preset, PRESETS)
    implied: dict[str, Any] = {"steps": None, "epochs": None} if changes.keys() & {"steps", "epochs"} else {}
    if PRESETS[preset].optimizer == "muon" and changes.get("regime", "lora") != "lora":
        implied |= {"optimizer": "adamw", "learning_rate": 1e-4}
    return changed(PRESETS, preset, implied | changes)
