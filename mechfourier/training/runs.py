"""A folder that a long job can resume from."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike, write_json
from mechfourier.data.run_record import RECORD_FORMAT, RECORD_NAME, read_record
from mechfourier.models.devices import check_device, processes
from mechfourier.training.run_files import delete, files_of_part, files_of_run

_REMEDY = "choose a new folder, or start over with --force (force=True)."


class Run:
    """A job's folder. It records what decides the job's result, and refuses to go on if any of that has changed.

    Args:
        folder: Where the job lives. It must be new, hold only hidden entries, or be an earlier attempt at the job.
        settings: The job's options, as JSON values.
        defaults: What a setting counts as in a record that does not mention it.
        inputs: Digests of what the settings only name, by a phrase that describes each.
        models: The models that the job reads. Their weights must stay the same, and `force` must not delete them.
        tokenizer: A tokenizer that it reads, which `force` must not delete either.
        force: Delete what an earlier job wrote in this folder. Nothing else in it is touched.
        device: "cpu" keeps a launch on the CPU.
    """

    def __init__(
        self,
        folder: PathLike,
        settings: Mapping[str, Any],
        *,
        defaults: Mapping[str, Any] | None = None,
        inputs: Mapping[str, str | None] | None = None,
        models: Collection[PathLike] = (),
        tokenizer: str | None = None,
        force: bool = False,
        device: str | None = None,
    ) -> None:
        check_device(device)
        if ":" in str(device):
            raise InputError(f"The Trainer picks its own GPU, so not {device!r}. Choose with CUDA_VISIBLE_DEVICES.")
        self.folder = Path(folder).expanduser()
        self.state = processes(device)
        self.record: dict[str, Any] = {"format": RECORD_FORMAT, "settings": _as_json(settings)}
        weights = {f"the weights in {model}": _weights_digest(model) for model in dict.fromkeys(models)}
        inputs = {name: value for name, value in {**weights, **(inputs or {})}.items() if value is not None}

        is_run = (self.folder / RECORD_NAME).is_file()
        if self.folder.is_file() or (not is_run and any(self.folder.glob("[!.]*"))):
            raise InputError(f"{self.folder} holds files that are not a mechfourier run. Choose a new folder.")
        if is_run and force:
            self._discard(filter(None, [*models, tokenizer]))
        elif is_run:
            earlier = read_record(self.folder)
            self._check_settings({**(defaults or {}), **earlier.get("settings", {})})
            self._check_inputs(earlier.get("inputs", {}), inputs)
            self.record = earlier
        self.state.wait_for_everyone()
        self.update(inputs=self.record.get("inputs", {}) | inputs)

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
            self.update(steps=done | {name: _as_json(work())})
        return self.record["steps"][name]

    def clear(self, folder: Path) -> None:
        """Delete the checkpoints of a finished part of the job, and its folder if that is then empty."""
        self.state.wait_for_everyone()
        if self.state.is_main_process:
            delete([*(path for each in folder.glob("checkpoint-*") for path in files_of_part(each)), folder])

    def _discard(self, sources: Iterable[PathLike]) -> None:
        try:
            regime = read_record(self.folder)["settings"].get("regime")
            model, adapter = regime not in (None, "lora"), regime == "lora"
        except (InputError, KeyError):  # A damaged record does not say which of the two its run saved.
            model = adapter = True
        files = files_of_run(self.folder, model=model, adapter=adapter)
        emptied = {path.parent.resolve() for path in files if path.is_file()}
        for source in sources:
            if Path(source).expanduser().resolve() in emptied:
                raise InputError(f"Starting over in {self.folder} would delete {source}. Choose a new folder.")
        self.state.wait_for_everyone()
        if self.state.is_main_process:
            # No job has these settings, so none resumes from what is left if the deletion stops half way.
            write_json(self.folder / RECORD_NAME, {"format": RECORD_FORMAT, "settings": {"discarded": True}})
            delete(files)

    def _check_settings(self, saved: Mapping[str, Any]) -> None:
        settings = self.record["settings"]
        changes = [
            f"{key} was {saved.get(key)!r} and is now {settings.get(key)!r}"
            for key in sorted(saved.keys() | settings.keys())
            if saved.get(key) != settings.get(key)
        ]
        if changes:
            raise InputError(
                f"{self.folder} holds a run with other settings: {'; '.join(changes)}. "
                f"Resume with the same settings, {_REMEDY}"
            )

    def _check_inputs(self, saved: Mapping[str, str], inputs: Mapping[str, str | None]) -> None:
        for name, value in inputs.items():
            if saved.get(name, value) != value:
                raise InputError(
                    f"The run in {self.folder} began before a change to {name}. Undo the change, {_REMEDY}"
                )


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def digest(items: Iterable[object]) -> str:
    """A short fingerprint of data, for a run's record."""
    state = hashlib.sha256()
    for item in items:
        state.update(repr(item).encode())
    return state.hexdigest()[:16]


def file_digest(path: PathLike) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _weights_digest(model: PathLike) -> str | None:
    """A fingerprint of the weights in a model's folder, or None for a hub name."""
    folder = Path(model).expanduser()
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return digest(map(file_digest, files)) if files else None
