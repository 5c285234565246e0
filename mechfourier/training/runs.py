"""A folder that a long job can resume from, and the Trainer settings that all jobs share."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainingArguments

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike, write_json
from mechfourier.core.options import current_options
from mechfourier.data.run_record import RECORD_FORMAT, RECORD_NAME, checkpoints_in, read_record
from mechfourier.models.devices import check_device, processes


class Run:
    """A job's folder. It records the job's settings, and refuses to go on under different ones.

    Args:
        folder: Where the job lives. It must be new, empty, or an earlier attempt at the same job.
        settings: Everything that decides the job's result, as JSON values.
        force: Discard an earlier job in this folder. A folder that holds anything else is never touched.
        device: "cpu" keeps a launch on the CPU.
    """

    def __init__(
        self, folder: PathLike, settings: dict[str, Any], *, force: bool = False, device: str | None = None
    ) -> None:
        check_device(device)
        if ":" in str(device):
            raise InputError(f"The Trainer picks its own GPU, so not {device!r}. Choose with CUDA_VISIBLE_DEVICES.")
        self.folder = Path(folder).expanduser()
        self.state = processes(device)
        settings = json.loads(json.dumps(settings))
        is_run = (self.folder / RECORD_NAME).is_file()
        if self.folder.is_file() or (not is_run and any(self.folder.glob("[!.]*"))):
            raise InputError(f"{self.folder} holds files that are not a mechfourier run. Choose a new folder.")
        if is_run and not force:
            self.record = read_record(self.folder)
            self._check_same(settings)
        else:
            self.record = {"format": RECORD_FORMAT, "settings": settings}
        self.state.wait_for_everyone()
        if is_run and force:
            self.clear(self.folder)
        self.update()

    def update(self, **entries: Any) -> None:
        """Add to the record on disk. Every process must call this; one writes."""
        self.record.update(entries)
        if self.state.is_main_process:
            write_json(self.folder / RECORD_NAME, self.record)
        self.state.wait_for_everyone()

    def step(self, name: str, work: Callable[[], Any]) -> Any:
        """What `work` returns, as JSON values. It runs only if no earlier attempt finished it."""
        done = self.record.get("steps", {})
        if name not in done:
            self.update(steps=done | {name: json.loads(json.dumps(work()))})
        return self.record["steps"][name]

    def clear(self, folder: Path) -> None:
        """Delete checkpoints that are no longer needed."""
        self.state.wait_for_everyone()
        if self.state.is_main_process:
            shutil.rmtree(folder, ignore_errors=True)

    def _check_same(self, settings: dict[str, Any]) -> None:
        saved = self.record["settings"]
        changed = [
            f"{key} was {saved.get(key)!r} and is now {settings.get(key)!r}"
            for key in sorted(saved.keys() | settings.keys())
            if saved.get(key) != settings.get(key)
        ]
        if changed:
            raise InputError(
                f"{self.folder} holds a run with other settings: {'; '.join(changed)}. "
                "Resume with the same settings, choose a new folder, or start over with --force (force=True)."
            )


def digest(items: Iterable[Any]) -> str:
    """A short fingerprint of data, for a run's settings."""
    state = hashlib.sha256()
    for item in items:
        state.update(repr(item).encode())
    return state.hexdigest()[:16]


class _ProgressBar(ProgressCallback):
    """Shows the latest numbers in the bar, and leaves standard output to the results."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.training_bar is not None and (shown := {k: logs[k] for k in ("loss", "eval_accuracy") if k in logs}):
            self.training_bar.set_postfix(shown)


def fit(trainer: Any) -> None:
    """Train, going on from the last checkpoint that was written to its end."""
    trainer.remove_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(_ProgressBar)
    finished = checkpoints_in(Path(trainer.args.output_dir))
    resumable = [str(path) for path in finished if (path / "trainer_state.json").exists()]
    trainer.train(resume_from_checkpoint=resumable[-1] if resumable else None)


def curve_of(trainer: Any) -> list[dict[str, float]]:
    names = {"loss": "train_loss", "eval_loss": "validation_loss", "eval_accuracy": "validation_accuracy"}
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for entry in trainer.state.log_history:
        by_step[entry["step"]] |= {name: entry[key] for key, name in names.items() if key in entry}
    return [{"step": step} | values for step, values in by_step.items() if values]


def trainer_arguments(folder: Path, *, batch_size: int, device: str | None, **options: Any) -> TrainingArguments:
    """Trainer settings in which `batch_size` is the total over all processes."""
    state = processes(device)
    if batch_size % state.num_processes:
        raise InputError(f"A batch of {batch_size} cannot be shared evenly between {state.num_processes} processes.")
    share = batch_size // state.num_processes
    defaults: dict[str, Any] = {
        "per_device_train_batch_size": share,
        "per_device_eval_batch_size": share,
        "use_cpu": state.device.type == "cpu",
        "dataloader_pin_memory": state.device.type == "cuda",
        "ddp_find_unused_parameters": False,
        "remove_unused_columns": False,
        "report_to": "none",
        "disable_tqdm": not current_options().progress,
    }
    arguments = TrainingArguments(str(folder), **(defaults | options))
    # One GPU to a process: the Trainer's own splitting over several would change the batch size, and cut packed rows.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments
