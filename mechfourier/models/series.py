"""A series of models, of which one at a time is in memory."""

import gc
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mechfourier.core.errors import InputError
from mechfourier.data.run_record import checkpoints_in
from mechfourier.models.loading import load

Value = TypeVar("Value")
_SMALL = 2**22
"""Bytes of weights that can wait for Python's own collection, since forcing one takes longer than their analysis."""


@dataclass(frozen=True)
class Entry:
    """A model that is loaded already, or the name and revision of one."""

    label: str
    source: Any
    revision: str | None = None

    @property
    def step(self) -> int | None:
        """The training step, where the label ends in one: "checkpoint-500", "step3000" or "step_20k"."""
        found = re.search(r"(?:step|checkpoint)[-_ ]?(\d+)(k?)$", self.label)
        if found is None:
            return None
        return 1000 * int(found[1]) if found[2] == "k" else int(found[1])

    def use(self, function: Callable[[Any], Value], device: str | None, tokenizer: Any = None) -> Value:
        """Call `function` with the model. One that had to be loaded for it is freed afterwards.

        Args:
            function: Takes the model. What it returns should not hold on to it.
            device: Where to load it.
            tokenizer: A tokenizer for checkpoints that have none of their own.
        """
        if hasattr(self.source, "hook_dict"):
            return function(self.source)
        model = load(self.source, revision=self.revision, device=device, tokenizer=tokenizer)
        value, size = function(model), sum(weight.nbytes for weight in model.parameters())
        del model
        if size > _SMALL:
            gc.collect()  # Hooked models hold cycles, so they would otherwise pile up.
        return value


def as_series(models: Any, revisions: Iterable[str] | None = None) -> list[Entry]:
    """From a Trainer's output folder, a hub name with revisions, a list, or a mapping from labels.

    Args:
        models: The models, their names, or a training run's folder. Each entry's `use` loads one for one call.
        revisions: The revisions of one model on the hub.
    """
    if revisions is not None:
        if not isinstance(models, str | os.PathLike):
            raise InputError(f"revisions= goes with one hub name, not with a {type(models).__name__}.")
        if isinstance(revisions, str):
            revisions = [revisions]
        entries = [Entry(str(revision), models, str(revision)) for revision in revisions]
    elif isinstance(models, str | os.PathLike):
        entries = [Entry(folder.name, folder) for folder in checkpoints_in(Path(models).expanduser())]
    elif hasattr(models, "parameters"):
        raise InputError("This takes several models. Pass a list, a dictionary, or a training run's folder.")
    elif isinstance(models, Mapping):
        entries = [Entry(str(label), source) for label, source in models.items()]
    else:
        entries = [Entry(_name_of(model), model) for model in models]
    if not entries:
        raise InputError(f"{models!r} holds no checkpoints. Give a training run's folder, or a list of models.")
    if len({entry.label for entry in entries}) < len(entries):
        raise InputError("Two of the models have the same name. Pass a dictionary that gives each a name of its own.")
    return entries


def _name_of(model: Any) -> str:
    if hasattr(model, "hook_dict"):
        return str(model.cfg.model_name)
    return str(getattr(model, "name_or_path", model))
