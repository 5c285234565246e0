"""A folder that a long job can resume from, and the Trainer settings that all jobs share."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from mechfourier.data.run_record import RECORD_FORMAT, RECORD_NAME, read_record
from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike, write_json
from mechfourier.models.batching import processes


class Run:
    """A job's folder. It records the job's settings, and refuses to go on under different ones.

    Args:
        folder: Where the job lives. It must be new, empty, or an earlier attempt at the same job.
        settings: Everything that decides the job's result, as JSON values.
        force: Discard an earlier job in this folder. A folder that holds anything else is never touched.
        device: "cpu" keeps a launch on the CPU.
    """

    def __init__(self, folder: PathLike, settings: dict[str, Any], *, force: bool = False, device: str | None = None):
        self.folder = Path(folder)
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
        if is_run and force and self.state.is_main_process:
            shutil.rmtree(self.folder)
        self.update()

    def update(self, **entries: Any) -> None:
        """Add to the record on disk. Every process must call this; one writes."""
        self.record.update(entries)
        if self.state.is_main_process:
            write_json(self.folder / RECORD_NAME, self.record)
        self.state.wait_for_everyone()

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


def last_checkpoint(folder: Path) -> str | None:
    """The newest checkpoint that was written to the end. A kill can leave a later one half done."""
    for checkpoint in sorted(folder.glob("checkpoint-[0-9]*"), key=lambda path: -int(path.name.split("-")[1])):
        try:
            json.loads((checkpoint / "trainer_state.json").read_text())  # The Trainer writes this last.
        except (OSError, ValueError):
            continue
        return str(checkpoint)
    return None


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
    }
    return TrainingArguments(str(folder), **(defaults | options))
