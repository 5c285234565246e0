"""The JSON record that a training run keeps beside its weights."""

import json
from pathlib import Path
from typing import Any

from mechfourier.core.errors import InputError
from mechfourier.data.messages import brief

RECORD_NAME = "mechfourier.json"
RECORD_FORMAT = 1


def read_record(folder: Path) -> dict[str, Any]:
    """The record of the run in `folder`, or of the run that it is a checkpoint of. Empty if there is none.

    Args:
        folder: The output folder of a training run, or one of its checkpoints.
    """
    path = (folder.resolve().parent if folder.name.startswith("checkpoint-") else folder) / RECORD_NAME
    if not path.is_file():
        return {}
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        newer = record["format"] > RECORD_FORMAT
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if newer:
        raise InputError(f"{path} has format {brief(record['format'])}, from a newer mechfourier. Upgrade to read it.")
    return record


def checkpoints_in(folder: Path) -> list[Path]:
    """A Trainer's checkpoints in order of step, without any that a kill left half written."""
    numbered = [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
    return sorted(filter(_is_complete, numbered), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _is_complete(checkpoint: Path) -> bool:
    state = checkpoint / "trainer_state.json"  # The Trainer writes this last.
    if not state.exists():
        return not (checkpoint.parent / RECORD_NAME).exists() and any(checkpoint.glob("*config.json"))
    try:
        return bool(json.loads(state.read_bytes()))
    except (ValueError, RecursionError):
        return False
