"""The commands that train. Each resumes when it is run again, and spreads out under `accelerate launch`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import mechfourier as mf
from mechfourier.cli.analyses import MaxOperand, ProblemFile, TaskName, Templates, own_problems, task_from
from mechfourier.cli.shared import (
    AsJson,
    Device,
    Dims,
    Force,
    RunFolder,
    Seed,
    Settings,
    delivering,
    listed,
    parse_settings,
    whole_numbers,
)
from mechfourier.core.options import steps as in_steps

if TYPE_CHECKING:  # Importing these takes seconds, which --help should not wait for.
    from mechfourier.data.labelled_tasks import LabelledTask
    from mechfourier.training import FineTuning

_LENS_PROBLEMS = 512

GlueTasks = Annotated[str | None, typer.Option("--task", help="GLUE tasks, separated by commas, or 'all'.")]
TaskData = Annotated[
    Path | None,
    typer.Option(help="GLUE's folder; or, without --task, a folder with train and test tables or image folders."),
]
TrainSize = Annotated[
    int | None, typer.Option(min=1, help="Fine-tune on a sample of this size, the same for any seed.")
]
EvalSize = Annotated[int | None, typer.Option(min=1, help="Score on a sample of this size, the same for any seed.")]
Tuning = Annotated[list[str] | None, typer.Option("--tune", help="Change a fine-tuning setting, such as epochs=1.")]
Steps = Annotated[int | None, typer.Option(help="Optimizer steps.")]


def _finish(name: str, result: "mf.Result", out: Path, as_json: bool) -> None:
    with delivering(out.expanduser() / "results", as_json) as output:
        output.add(mf.Report({name: result}, title=result.title))


def _tasks(
    names: str | None, folder: Path | None, train_size: int | None, eval_size: int | None
) -> list["LabelledTask"]:
    from mechfourier.data.labelled_tasks import GLUE, folder_task

    if names == "all":
        tasks = [mf.data.glue(name, folder) for name in GLUE]
    elif names is not None:
        tasks = [mf.data.glue(name, folder) for name in listed(names) or ()]
    elif folder is not None:
        tasks = [folder_task(folder)]
    else:
        tasks = []
    return [task.sample(train_size, eval_size) for task in tasks]


def _one_task(
    name: str | None, folder: Path | None, train_size: int | None, eval_size: int | None, tune: list[str] | None
) -> "LabelledTask | None":
    if name is None and folder is None and (train_size or eval_size or tune):
        raise mf.InputError("--tune, --train-size and --eval-size are for fine-tuning, which needs --task or --data.")
    tasks = _tasks(name, folder, train_size, eval_size)
    if len(tasks) > 1:
        raise mf.InputError("This command fine-tunes on one task. Give --task one name.")
    return tasks[0] if tasks else None


def _finetuning(pairs: list[str] | None) -> "FineTuning":
    from mechfourier.training.recipes import changed

    return changed(mf.training.FineTuning(), parse_settings(pairs))


def train(
    out: RunFolder,
    preset: Annotated[
        str, typer.Option(help="lora, grokking, paper-addition, narrow-scratch... Several, with commas, are compared.")
    ] = "lora",
    model: Annotated[str | None, typer.Option(help="A hub name or folder. By default, the preset's.")] = None,
    regime: Annotated[
        str | None, typer.Option(help="lora, full, scratch, frozen-embeddings or shuffled-embeddings.")
    ] = None,
    task: TaskName = None,
    template: Templates = None,
    max_operand: MaxOperand = None,
    problem_file: ProblemFile = None,
    steps: Steps = None,
    settings: Settings = None,
    as_json: AsJson = False,
    device: Device = None,
    seed: Seed = 0,
    force: Force = False,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each preset, with seeds from --seed up.")] = 1,
) -> None:
    """Train a language model on arithmetic."""
    from mechfourier.data.tasks import Task, split_problems
    from mechfourier.training.recipes import GROKKING, make_recipe
    from mechfourier.training.runs import Run

    changes = parse_settings(settings, model=model, regime=regime, steps=steps, seed=seed)
    if "task" in changes and (task is not None or problem_file is not None):
        raise mf.InputError("--set task= would be overruled by --task or --problems. Give only one of them.")
    if preset == GROKKING:
        if template or max_operand is not None or problem_file or seeds > 1:
            raise mf.InputError("The grokking preset takes no --template, --max-operand, --problems or --seeds.")
        _finish("training", mf.train(out, task, preset=GROKKING, device=device, force=force, **changes), out, as_json)
        return
    recipes = {name: make_recipe(name, changes) for name in listed(preset) or [preset]}
    changes.pop("task", None)
    data = {
        name: own_problems(problem_file, task, template, max_operand)
        if problem_file
        else task_from(task or recipe.task, template, max_operand)
        for name, recipe in recipes.items()
    }
    if len(recipes) == 1 and seeds == 1:
        [(name, problems)] = data.items()
        _finish("training", mf.train(out, problems, preset=name, device=device, force=force, **changes), out, as_json)
        return

    if len({task or recipe.task for recipe in recipes.values()}) > 1 and not problem_file:
        raise mf.InputError("These presets train on different tasks, so they cannot be compared. Choose with --task.")
    root = Run(out, {"several_runs": True}, force=force, device=device).folder
    first_seed = changes.pop("seed")
    runs = {
        (name, seed): root / f"{name}-seed-{seed}" for seed in range(first_seed, first_seed + seeds) for name in data
    }
    with in_steps(len(runs)) as announce:
        for (name, run_seed), folder in runs.items():
            announce(folder.name)
            mf.train(folder, data[name], preset=name, device=device, force=force, seed=run_seed, **changes)
    *_, problems = data.values()
    test = (problems if isinstance(problems, Task) else split_problems(problems)).test[:_LENS_PROBLEMS]
    with delivering(root / "results", as_json) as output:
        output.add(mf.Report({"training": mf.training.learning_curves(*runs.values())}, title="Training"))
        output.add(_compared({name: runs[name, first_seed] for name in data}, test, device))


def _compared(runs: dict[str, Path], problems: "mf.Problems", device: str | None) -> "mf.Report":
    try:
        return mf.Report({"comparison": mf.fourier.compare(runs, problems, device=device)}, title="Training")
    except mf.InputError as error:  # The lens cannot read every model that can be trained.
        return mf.Report({}, title="Training", skipped={"comparison": str(error)})


def finetune(
    model: Annotated[str, typer.Argument(help="A pre-trained model's hub name or folder.")],
    out: RunFolder,
    task: GlueTasks = None,
    data: TaskData = None,
    dims: Dims = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="How many runs, with seeds counting up from --seed.")] = 5,
    by_layer: Annotated[bool, typer.Option("--by-layer", help="Also remove from one layer at a time.")] = False,
    remove_before: Annotated[bool, typer.Option("--remove-before", help="Also fine-tune without them.")] = False,
    train_size: TrainSize = None,
    eval_size: EvalSize = None,
    tune: Tuning = None,
    as_json: AsJson = False,
    device: Device = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Fine-tune a classifier, then remove its outlier dimensions."""
    if task is None and data is None:
        raise mf.InputError("Say what to fine-tune on, with --task, --data or both.")
    result = mf.training.finetune_and_remove(
        model,
        _tasks(task, data, train_size, eval_size),
        out,
        dims=whole_numbers("--dims", dims),
        seeds=range(seed, seed + seeds),
        settings=_finetuning(tune),
        by_layer=by_layer,
        remove_before=remove_before,
        device=device,
        force=force,
    )
    _finish("removal", result, out, as_json)


def pretrain(
    corpus: Annotated[Path, typer.Argument(help="A text file or folder, of any size.")],
    out: RunFolder,
    preset: Annotated[str, typer.Option(help="narrow, small or bert-medium.")] = "small",
    schemes: Annotated[str, typer.Option(help="Separated by commas.")] = "SENTENCE,CHUNK,SENTENCE_FREQ",
    steps: Steps = None,
    vocab_size: Annotated[int | None, typer.Option(help="Train a vocabulary of this size.")] = None,
    settings: Settings = None,
    task: GlueTasks = None,
    data: TaskData = None,
    train_size: TrainSize = None,
    eval_size: EvalSize = None,
    tune: Tuning = None,
    as_json: AsJson = False,
    device: Device = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Pre-train a BERT under each of the paper's schemes, and compare their outliers."""
    result = mf.training.pretrain(
        corpus,
        out,
        preset=preset,
        schemes=listed(schemes) or [],
        task=_one_task(task, data, train_size, eval_size, tune),
        finetuning=_finetuning(tune),
        device=device,
        force=force,
        **parse_settings(settings, steps=steps, vocab_size=vocab_size, seed=seed),
    )
    _finish("schemes", result, out, as_json)


def emergence(
    checkpoints: Annotated[
        list[str], typer.Argument(help="A Trainer's folder, several names, or one with --revisions.")
    ],
    texts: Annotated[Path, typer.Option(help="The texts to score.")],
    out: RunFolder,
    revisions: Annotated[str | None, typer.Option(help="Such as step1000,step8000,step143000.")] = None,
    dims: Dims = None,
    sample: Annotated[int, typer.Option(min=1, help="Pieces of text to use.")] = 32,
    tokenizer: Annotated[str | None, typer.Option(help="For checkpoints saved without one.")] = None,
    task: GlueTasks = None,
    data: TaskData = None,
    train_size: TrainSize = None,
    eval_size: EvalSize = None,
    tune: Tuning = None,
    as_json: AsJson = False,
    device: Device = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Follow outlier dimensions through a series of checkpoints."""
    result = mf.training.emergence(
        checkpoints[0] if len(checkpoints) == 1 else checkpoints,
        texts,
        out,
        revisions=listed(revisions),
        dims=whole_numbers("--dims", dims),
        task=_one_task(task, data, train_size, eval_size, tune),
        finetuning=_finetuning(tune),
        seeds=seed,
        tokenizer=tokenizer,
        sample=sample,
        seed=seed,
        device=device,
        force=force,
    )
    _finish("emergence", result, out, as_json)
