"""The options that say which problems, or which labelled task, a command works on."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mechfourier as mf
from mechfourier.cli.shared import listed, parse_settings

if TYPE_CHECKING:  # Importing these takes seconds, which --help should not wait for.
    from mechfourier.data import LabelledTask, Task
    from mechfourier.data.problems import Problems
    from mechfourier.training import FineTuning

_SAMPLE = "a sample of this size, the same for any seed."
_DATA = "GLUE's folder; or, without --task, a folder with train and test tables or image folders."


@dataclass(frozen=True)
class Arithmetic:
    """A task of ours, or the user's own problems."""

    task: Annotated[str | None, typer.Option(help="addition, subtraction, multiplication, or addition-mod-M.")] = None
    template: Annotated[list[str] | None, typer.Option(help="A prompt with {a} and {b}. Repeatable.")] = None
    max_operand: Annotated[int | None, typer.Option(min=4, help="Operands run from 0 to this. By default 260.")] = None
    problems: Annotated[Path | None, typer.Option(help="Your own: columns prompt and answer.")] = None

    def read(self, usual_task: str, min_operand: int = 0) -> "Task | Problems":
        from mechfourier.data.tasks import named_task

        if self.problems is not None:
            if self.task or self.template or min_operand or self.max_operand:
                raise mf.InputError(
                    "--problems takes the place of --task, --template and --max-operand. Leave those out."
                )
            return mf.read_problems(self.problems)
        options: dict[str, Any] = {"templates": self.template} if self.template else {}
        if self.max_operand is not None:
            options["operands"] = range(min_operand, self.max_operand + 1)
        elif min_operand:
            raise mf.InputError("--min-operand needs --max-operand too.")
        return named_task(self.task or usual_task, **options)


def splits_of(data: "Task | Problems", limit: int, shots: int = 0, seed: int = 0) -> list["Problems"]:
    """Up to `limit` problems to test, as many to validate on and the rest to fit on, after `shots` solved examples."""
    if not isinstance(data, mf.Problems):
        task = data.few_shot(shots, seed=seed) if shots else data
        return [task.test[:limit], task.validation[:limit], task.train]
    if shots >= len(data):
        raise mf.InputError(f"--shots {shots} would use up all {len(data)} problems as examples. Ask for fewer.")
    order = random.Random(seed).sample(range(len(data)), len(data))
    examples, rest = data[order[:shots]], order[shots:]
    parts = sorted(rest[:limit]), sorted(rest[limit : 2 * limit]), rest[2 * limit :]
    return [data[rows].with_examples(examples) for rows in parts]


@dataclass(frozen=True)
class Tuning:
    """What to fine-tune a classifier on, and how."""

    task: Annotated[str | None, typer.Option(help="GLUE tasks, separated by commas, or 'all'.")] = None
    data: Annotated[Path | None, typer.Option(help=_DATA)] = None
    train_size: Annotated[int | None, typer.Option(min=1, help=f"Fine-tune on {_SAMPLE}")] = None
    eval_size: Annotated[int | None, typer.Option(min=1, help=f"Score on {_SAMPLE}")] = None
    tune: Annotated[list[str] | None, typer.Option(help="Change a fine-tuning setting, such as epochs=1.")] = None

    def tasks(self) -> list["LabelledTask"]:
        from mechfourier.data.labelled_tasks import GLUE

        if self.task is None:
            tasks = [] if self.data is None else [mf.data.folder_task(self.data)]
        else:
            tasks = [
                mf.data.glue(name, self.data) for name in (GLUE if self.task == "all" else listed(self.task) or ())
            ]
        return [task.sample(self.train_size, self.eval_size) for task in tasks]

    def settings(self) -> "FineTuning":
        from mechfourier.training.recipes import changed

        return changed(mf.training.FineTuning(), parse_settings(self.tune))

    def if_asked(self) -> dict[str, Any]:
        """The arguments of a job that may also fine-tune, on one task."""
        if self.task is None and self.data is None and (self.train_size or self.eval_size or self.tune):
            raise mf.InputError(
                "--tune, --train-size and --eval-size are for fine-tuning, which needs --task or --data."
            )
        if len(tasks := self.tasks()) > 1:
            raise mf.InputError("This command fine-tunes on one task. Give --task one name.")
        return {"task": tasks[0] if tasks else None, "finetuning": self.settings()}
