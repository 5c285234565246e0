"""The Trainer that all jobs share: a run that it resumes ends exactly as an unbroken one does."""

import copy
import math
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from mechfourier.core.errors import InputError, warn
from mechfourier.core.options import current_options
from mechfourier.data.run_record import checkpoints_in, step_of
from mechfourier.models import hub
from mechfourier.models.devices import processes
from mechfourier.models.products import fastest_products, tokens_in
from mechfourier.training.run_files import delete, files_of_part

_CURVE_COLUMNS = {"loss": "train_loss", "eval_loss": "validation_loss", "eval_accuracy": "validation_accuracy"}


def trainer_arguments(folder: Path, *, batch_size: int, device: str | None, **options: Any) -> TrainingArguments:
    """Trainer settings in which `batch_size` is the total over all processes."""
    state = processes(device)
    if batch_size % state.num_processes:
        raise InputError(f"A batch of {batch_size} cannot be shared evenly between {state.num_processes} processes.")
    on_cpu = _trains_on_cpu(state, device)
    defaults = {
        "per_device_train_batch_size": batch_size // state.num_processes,
        "use_cpu": on_cpu,
        "dataloader_pin_memory": not on_cpu and torch.cuda.is_available(),
        "ddp_find_unused_parameters": False,
        "remove_unused_columns": False,
        "logging_nan_inf_filter": False,  # It would report a mean of earlier losses in place of a NaN.
        "report_to": "none",
        "disable_tqdm": not current_options().progress,
    }
    arguments = TrainingArguments(str(folder), **(defaults | options))
    # One GPU to a process: the Trainer's own splitting over several would change the batch size, and cut packed rows.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def _trains_on_cpu(state: PartialState, device: str | None) -> bool:
    # accelerate's state keeps the device of whatever came first, which binds only processes that are connected.
    if state.num_processes == 1:
        return str(device) == "cpu" or not torch.accelerator.is_available()
    if device is not None and str(device) != state.device.type:
        raise InputError(
            f"The processes of this launch are connected on {state.device.type}, so device={device!r} cannot be "
            "used. Give this job a launch of its own."
        )
    return state.device.type == "cpu"


class ResumingTrainer(Trainer):
    """A Trainer that goes on from the last whole checkpoint in its folder.

    Args:
        keep_checkpoints: How many of the latest checkpoints to keep. By default, all are kept.
        bf16: Multiply in bf16. The Trainer's own switch would leave the model and the process in that mode.
        **options: The Trainer's own arguments.
    """

    def __init__(self, *, keep_checkpoints: int | None = None, bf16: bool = False, **options: Any) -> None:
        super().__init__(callbacks=[_Checkpointing(keep_checkpoints)], **options)
        self._bf16 = bf16
        self.model_accepts_loss_kwargs = False  # Each loss here is already a mean over its batch.
        self.remove_callback(PrinterCallback)
        if self.pop_callback(ProgressCallback):
            self.add_callback(_ProgressBar)

    def fit(self) -> None:
        """Train to the last step, from wherever an earlier attempt stopped."""
        checkpoint = _last_whole_checkpoint(Path(self.args.output_dir))
        if checkpoint and (earlier := len(list(checkpoint.glob("rng_state*.pth")))) != self.args.world_size:
            warn(
                f"{checkpoint} holds the random state of {earlier} processes, and there are now "
                f"{self.args.world_size}. The run goes on, but will not equal an unbroken one exactly."
            )
        self.train(resume_from_checkpoint=checkpoint and str(checkpoint))

    def curve(self) -> list[dict[str, float]]:
        """The losses and accuracies that were logged, with one row for each step."""
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for entry in self.state.log_history:
            by_step[entry["step"]] |= {name: entry[key] for key, name in _CURVE_COLUMNS.items() if key in entry}
        return [{"step": step} | values for step, values in by_step.items() if values]

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        with self._fastest_products(inputs):
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with self._fastest_products(inputs):
            return super().prediction_step(model, inputs, *args, **kwargs)

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> AbstractContextManager[Any]:
        return torch.autocast(self.args.device.type, torch.bfloat16) if self._bf16 else nullcontext()

    def _fastest_products(self, inputs: dict[str, Any]) -> AbstractContextManager[Any]:
        if self._bf16 or not hasattr(self.model, "main_input_name"):  # A head alone is too small to gain.
            return nullcontext()
        model, tokens = self.model, tokens_in(inputs[self.model.main_input_name])
        return fastest_products(self.args.device, model.dtype, tokens, model.config.hidden_size)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        model = self.model if model is None else model
        if not isinstance(model, PreTrainedModel):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            return
        # Weights are saved under the names that the original model's file had, and only from_pretrained maps those
        # back. The Trainer would skip every weight whose name differs.
        with hub.fetching(resume_from_checkpoint):
            saved, report = type(model).from_pretrained(
                resume_from_checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{resume_from_checkpoint} lacks the weight {missing[0]}. Delete it, and run this again.")
        model.load_state_dict(saved.state_dict())

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from the checkpoint of its last step, the Trainer would take one step more.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)


class _Checkpointing(TrainerCallback):
    def __init__(self, keep: int | None) -> None:
        self._keep = keep

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A checkpoint does not hold the losses that are not logged yet, so a resumed curve would miss them.
        if control.should_save:
            control.should_log = True

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if not math.isfinite(logs.get("loss", 0)):
            raise InputError(
                f"Training diverged: the loss is {logs['loss']} by step {state.global_step}. Check that the model's "
                "weights and the labels are finite, or lower learning_rate."
            )

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # The Trainer's own limit would also delete a user's "checkpoint-best".
        if not self._keep or not args.should_save:
            return
        so_far = [path for path in checkpoints_in(Path(args.output_dir)) if step_of(path) <= state.global_step]
        for checkpoint in so_far[: -self._keep]:
            delete(files_of_part(checkpoint))


class _ProgressBar(ProgressCallback):
    """Shows the latest numbers in the bar, and leaves standard output to the results."""

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        shown = {name: logs[name] for name in ("loss", "eval_accuracy") if name in logs}
        if self.training_bar is not None and shown:
            self.training_bar.set_postfix(shown)


def _last_whole_checkpoint(folder: Path) -> Path | None:
    for checkpoint in reversed(checkpoints_in(folder)):
        damage = _damage(checkpoint)
        if damage is None:
            return checkpoint
        warn(f"{checkpoint} cannot be resumed, since {damage}. Its steps are trained again.")
    return None


def _damage(checkpoint: Path) -> str | None:
    """What keeps a run from going on from this checkpoint, if anything does."""
    for pattern in ("*model*.safetensors", "optimizer.pt", "scheduler.pt", "rng_state*.pth", "trainer_state.json"):
        if not any(checkpoint.glob(pattern)):
            return f"it has no {pattern.replace('*', '')}"
    for path in files_of_part(checkpoint.resolve()):
        if hub.is_damaged(path):
            return f"its {path.name} is damaged"
    return None
