"""The grokking preset: one block that learns modular arithmetic long after it has memorised its training pairs."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechfourier.core.errors import InputError, check_choice, check_count, warn
from mechfourier.core.files import PathLike, atomic, write_json
from mechfourier.core.options import progress
from mechfourier.data.run_record import checkpoints_in
from mechfourier.fourier.modular.pairs import MAX_MODULUS, OPERATIONS, Pairs, answers_of
from mechfourier.fourier.modular.progress import FITTED, GENERALISED, ModularProgress, modular_progress
from mechfourier.models.devices import default_device
from mechfourier.models.toys import CONFIG, WEIGHTS
from mechfourier.training.grokking_model import Weights, config_of, initial_weights, last_logits, zero_biases
from mechfourier.training.recipes import changed, check_rates, check_shares
from mechfourier.training.runs import Run

_OPTIMIZER, _STATE = "optimizer.safetensors", "trainer_state.json"
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_MOST_CHECKPOINTS = 1000


@dataclass(frozen=True)
class Grokking:
    """Everything that decides a run of the grokking preset: one block without norms or biases, on `[a, b, =]`.

    Attributes:
        modulus: The p of (a + b) mod p.
        operation: "addition", "subtraction" or "multiplication".
        train_share: The share of all pairs that is trained on. The rest are the test pairs.
        width: The width of the residual stream.
        heads: The number of attention heads.
        neurons: The width of the ReLU MLP.
        init_scale: Weights start with a standard deviation of this over the square root of `width`.
        learning_rate: AdamW's constant rate. Every step takes all the training pairs.
        weight_decay: AdamW's weight decay.
        beta2: The decay of AdamW's second moment.
        steps: The most steps. A run that has reached them goes on if it is given more.
        hold_steps: Stop once over 99% of the test pairs have been right for this many steps. None never stops early.
        checkpoint_steps: Score the test pairs and save this often.
        seed: Fixes the split and the first weights.
    """

    modulus: int = 59
    operation: str = "addition"
    train_share: float = 0.45
    width: int = 128
    heads: int = 4
    neurons: int = 512
    init_scale: float = 0.8
    learning_rate: float = 3e-3
    weight_decay: float = 1.0
    beta2: float = 0.98
    steps: int = 8000
    hold_steps: int | None = 300
    checkpoint_steps: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("operation", self.operation, OPERATIONS)
        check_count("modulus", self.modulus, 3, MAX_MODULUS)
        limits = {"width": 4096, "heads": 256, "neurons": 16_384, "steps": 10**7, "checkpoint_steps": 10**7}
        for name, most in limits.items():
            check_count(name, getattr(self, name), 1, most)
        check_count("hold_steps", self.hold_steps or 0, 0)
        check_count("seed", self.seed, 0, 2**63)
        check_rates(self, "train_share", "init_scale", "learning_rate", "weight_decay")
        check_shares(self, "beta2")
        if not 0 < round(self.train_share * self.modulus**2) < self.modulus**2:
            raise InputError(f"train_share={self.train_share} must leave some pairs to train on and some to test on.")
        if not (self.learning_rate > 0 and self.init_scale > 0):
            raise InputError("learning_rate and init_scale must be above 0.")
        if self.width % self.heads:
            raise InputError(f"width={self.width} must be a multiple of heads={self.heads}.")
        if self.steps > _MOST_CHECKPOINTS * self.checkpoint_steps:
            raise InputError(
                f"steps={self.steps:,} could write over {_MOST_CHECKPOINTS:,} checkpoints. Raise checkpoint_steps=."
            )


def grokking_recipe(task: object, settings: Mapping[str, Any]) -> Grokking:
    """The preset with these changes. A task may name the modulus."""
    if task is None:
        return changed(Grokking(), settings)
    found = re.fullmatch(r"(\w+)-mod-(\d{1,9})", task) if isinstance(task, str) else None
    if found is None or settings.keys() & {"modulus", "operation"}:
        raise InputError(
            "The grokking preset makes its own problems. Name them either with a task such as 'addition-mod-113', or "
            "with the settings modulus= and operation=."
        )
    return changed(Grokking(), {**settings, "operation": found[1], "modulus": int(found[2])})


def train_until_grokked(out: PathLike, recipe: Grokking, *, device: str | None, force: bool) -> ModularProgress:
    """Train or resume, and then measure every checkpoint."""
    # The rate is constant, so the length of a run has no bearing on its earlier steps.
    settings = {name: value for name, value in asdict(recipe).items() if name not in ("steps", "hold_steps")}
    run = Run(out, {"preset": "grokking", "regime": "scratch", **settings}, force=force, device=device)
    training = _Training(recipe, torch.device(device or default_device()))
    training.resume(run)
    if training.step > recipe.steps:
        raise InputError(f"The run in {run.folder} is already at step {training.step:,}, past steps={recipe.steps:,}.")
    run.update(train_rows=training.train_rows)
    with progress(None, "Grokking", total=recipe.steps, initial=training.step) as bar:
        while not training.is_finished():
            if training.curve:
                training.advance()
                bar.update()
            if training.step % recipe.checkpoint_steps == 0 or training.step == recipe.steps:
                training.note_scores()
                bar.set_postfix({name: training.curve[-1][name] for name in ("train_accuracy", "test_accuracy")})
                if run.state.is_main_process:
                    training.save_checkpoint(run.folder / f"checkpoint-{training.step}")
    if run.state.is_main_process:
        training.save_model(run.folder)
    scores = {name: training.score(split) for name, split in training.splits.items()}
    run.update(curve=training.curve, scores=scores, first_fit=training.first_fit)
    return modular_progress(run.folder, seed=recipe.seed, device=device)


class _Split(NamedTuple):
    tokens: Tensor
    answers: Tensor


class _Training:
    """The weights and the optimizer at one step, and the scores so far."""

    def __init__(self, recipe: Grokking, device: torch.device) -> None:
        modulus, generator = recipe.modulus, torch.Generator().manual_seed(recipe.seed)
        pairs = Pairs(answers_of(recipe.operation, modulus), recipe.operation, equals=modulus)
        order, count = torch.randperm(modulus**2, generator=generator), round(recipe.train_share * modulus**2)
        tokens, answers = torch.tensor(pairs.rows()), pairs.answers.flatten()
        self.recipe, self.train_rows = recipe, sorted(order[:count].tolist())
        self.splits = {
            name: _Split(tokens[rows].to(device), answers[rows])
            for name, rows in (("train", order[:count]), ("test", order[count:]))
        }
        self.config = config_of(modulus, recipe.width, recipe.heads, recipe.neurons)
        first = initial_weights(self.config, recipe.init_scale, generator)
        self.weights = {name: weight.to(device).requires_grad_() for name, weight in first.items()}
        self.optimizer = torch.optim.AdamW(
            self.weights.values(), recipe.learning_rate, (0.9, recipe.beta2), weight_decay=recipe.weight_decay
        )
        self.step = 0
        self.curve: list[dict[str, float]] = []
        self.first_fit: dict[str, float] | None = None

    def advance(self) -> None:
        with torch.enable_grad():
            loss, accuracy = self._loss_and_accuracy(self.splits["train"])
            self._note_fit(accuracy)
            self.optimizer.zero_grad()
            loss.backward()
        self.optimizer.step()
        self.step += 1

    def score(self, split: _Split) -> dict[str, float]:
        with torch.no_grad():
            loss, accuracy = self._loss_and_accuracy(split)
        return {"problems": len(split.answers), "accuracy": accuracy, "loss": float(loss)}

    def note_scores(self) -> None:
        row: dict[str, float] = {"step": self.step}
        for name, split in self.splits.items():
            score = self.score(split)
            row |= {f"{name}_loss": score["loss"], f"{name}_accuracy": score["accuracy"]}
        self._note_fit(row["train_accuracy"])
        self.curve.append(row)

    def is_finished(self) -> bool:
        if not self.curve or self.curve[-1]["step"] != self.step:
            return False
        if self.step == self.recipe.steps:
            return True
        if self.recipe.hold_steps is None:
            return False
        last_below = max((row["step"] for row in self.curve if row["test_accuracy"] <= GENERALISED), default=-1)
        return any(last_below < row["step"] <= self.step - self.recipe.hold_steps for row in self.curve)

    def save_model(self, folder: Path) -> None:
        _write(folder / WEIGHTS, self.weights | zero_biases(self.config))
        write_json(folder / CONFIG, self.config)

    def save_checkpoint(self, folder: Path) -> None:
        self.save_model(folder)
        moments = {
            f"{name}.{moment}": tensor
            for name, weight in self.weights.items()
            for moment, tensor in self.optimizer.state.get(weight, {}).items()
        }
        _write(folder / _OPTIMIZER, moments)
        # Written last, since it marks the checkpoint as complete.
        write_json(folder / _STATE, {"global_step": self.step, "curve": self.curve, "first_fit": self.first_fit})

    def resume(self, run: Run) -> None:
        """Go on from the last checkpoint that can be read."""
        for folder in reversed(checkpoints_in(run.folder)):
            try:
                self._restore(folder)
            except (OSError, SafetensorError, KeyError) as error:
                warn(f"{folder} is damaged ({error}), so the run goes on from before it.")
            else:
                break
        run.state.wait_for_everyone()

    def _restore(self, folder: Path) -> None:
        state, saved = json.loads((folder / _STATE).read_bytes()), load_file(folder / WEIGHTS)
        step, curve, first_fit = state["global_step"], state["curve"], state["first_fit"]
        weights, moments = {name: saved[name] for name in self.weights}, load_file(folder / _OPTIMIZER)
        if step:
            by_weight = [{moment: moments[f"{name}.{moment}"].clone() for moment in _MOMENTS} for name in weights]
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(enumerate(by_weight))})
        for name, weight in self.weights.items():
            weight.data.copy_(weights[name])
        self.step, self.curve, self.first_fit = step, curve, first_fit

    def _loss_and_accuracy(self, split: _Split) -> tuple[Tensor, float]:
        # In double precision: single rounds the smallest losses to zero, and their gradients with them.
        logits = last_logits(self.weights, split.tokens).cpu().double()
        loss = cross_entropy(logits, split.answers)
        if not math.isfinite(loss.item()):
            raise InputError(f"The loss is not finite at step {self.step:,}. Start over with a lower learning_rate.")
        return loss, float((logits.argmax(-1) == split.answers).double().mean())

    def _note_fit(self, train_accuracy: float) -> None:
        if self.first_fit is None and train_accuracy >= FITTED:
            self.first_fit = {"step": self.step, "test_accuracy": self.score(self.splits["test"])["accuracy"]}


def _write(path: Path, tensors: Weights) -> None:
    with atomic(path) as scratch:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, scratch)
