"""The commands that train. Each resumes when it is run again, and spreads out under `accelerate launch`."""

from pathlib import Path
from typing import Annotated

import typer

import mechfourier as mf
from mechfourier.cli.shared import Common, Dims, delivering, dimensions, listed, parse_settings
from mechfourier.cli.tasks import Arithmetic, Tuning
from mechfourier.experiments import presets_compared

RunFolder = Annotated[Path, typer.Option(help="The run's folder. The same command resumes it.")]
Settings = Annotated[list[str] | None, typer.Option("--set", help="Change any setting, such as learning_rate=1e-4.")]
Steps = Annotated[int | None, typer.Option(help="Optimizer steps.")]


def _finish(name: str, result: "mf.Result", out: Path, common: Common) -> None:
    with delivering(out.expanduser() / "results", common.as_json) as output:
        output.add(mf.Report({name: result}, title=result.title))


def train(
    out: RunFolder,
    arithmetic: Arithmetic,
    common: Common,
    preset: Annotated[
        str, typer.Option(help="lora, grokking, paper-addition, narrow-scratch... Several, with commas, are compared.")
    ] = "lora",
    model: Annotated[str | None, typer.Option(help="A hub name or folder. By default, the preset's.")] = None,
    regime: Annotated[
        str | None, typer.Option(help="lora, full, scratch, frozen-embeddings or shuffled-embeddings.")
    ] = None,
    steps: Steps = None,
    settings: Settings = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each preset, with seeds from --seed up.")] = 1,
) -> None:
    """Train a language model on arithmetic."""
    from mechfourier.data.tasks import Task, split_problems
    from mechfourier.training.recipes import GROKKING, make_recipe
    from mechfourier.training.runs import Run

    changes = parse_settings(settings, model=model, regime=regime, steps=steps, seed=common.seed)
    is_chosen = arithmetic.task is not None or arithmetic.problems is not None
    if "task" in changes and is_chosen:
        raise mf.InputError("--set task= would be overruled by --task or --problems. Give only one of them.")
    if preset == GROKKING:
        if arithmetic.template or arithmetic.max_operand or arithmetic.problems or seeds > 1:
            raise mf.InputError("The grokking preset takes no --template, --max-operand, --problems or --seeds.")
        _finish("training", mf.train(out, arithmetic.task, preset=GROKKING, **common.job, **changes), out, common)
        return
    presets = list(dict.fromkeys(listed(preset) or [preset]))
    usual_task, *other_tasks = {make_recipe(name, changes).task for name in presets}
    if other_tasks and not is_chosen:
        raise mf.InputError("These presets train on different tasks, so they cannot be compared. Choose with --task.")
    changes.pop("task", None)
    data = arithmetic.read(usual_task)
    task = data if isinstance(data, Task) else split_problems(data)
    if len(presets) == 1 and seeds == 1:
        _finish("training", mf.train(out, task, preset=presets[0], **common.job, **changes), out, common)
        return

    root, first_seed = Run(out, {"several_runs": True}, **common.job).folder, changes.pop("seed")
    results = presets_compared(root, task, presets, range(first_seed, first_seed + seeds), **common.job, **changes)
    curves = next(results)
    with delivering(root / "results", common.as_json) as output:
        output.add_each("Training", [curves])
        try:
            compared = mf.Report(dict(results), title="Training")
        except mf.InputError as error:  # The lens cannot read every model that can be trained.
            compared = mf.Report({}, title="Training", skipped={"comparison": str(error)})
        output.add(compared)


def finetune(
    model: Annotated[str, typer.Argument(help="A pre-trained model's hub name or folder.")],
    out: RunFolder,
    tuning: Tuning,
    common: Common,
    dims: Dims = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="How many runs, with seeds counting up from --seed.")] = 5,
    by_layer: Annotated[bool, typer.Option("--by-layer", help="Also remove from one layer at a time.")] = False,
    remove_before: Annotated[bool, typer.Option("--remove-before", help="Also fine-tune without them.")] = False,
) -> None:
    """Fine-tune a classifier, then remove its outlier dimensions."""
    if tuning.task is None and tuning.data is None:
        raise mf.InputError("Say what to fine-tune on, with --task, --data or both.")
    result = mf.training.finetune_and_remove(
        model,
        tuning.tasks(),
        out,
        dims=dimensions(dims),
        seeds=common.seeds(seeds),
        settings=tuning.settings(),
        by_layer=by_layer,
        remove_before=remove_before,
        **common.job,
    )
    _finish("removal", result, out, common)


def pretrain(
    corpus: Annotated[Path, typer.Argument(help="A text file or folder, of any size.")],
    out: RunFolder,
    tuning: Tuning,
    common: Common,
    preset: Annotated[str, typer.Option(help="narrow, small or bert-medium.")] = "small",
    schemes: Annotated[str, typer.Option(help="Separated by commas.")] = "SENTENCE,CHUNK,SENTENCE_FREQ",
    steps: Steps = None,
    vocab_size: Annotated[int | None, typer.Option(help="Train a vocabulary of this size.")] = None,
    settings: Settings = None,
) -> None:
    """Pre-train a BERT under each of the paper's schemes, and compare their outliers."""
    result = mf.training.pretrain(
        corpus,
        out,
        preset=preset,
        schemes=listed(schemes) or [],
        **tuning.if_asked(),
        **common.job,
        **parse_settings(settings, steps=steps, vocab_size=vocab_size, seed=common.seed),
    )
    _finish("schemes", result, out, common)


def emergence(
    checkpoints: Annotated[
        list[str], typer.Argument(help="A Trainer's folder, several names, or one with --revisions.")
    ],
    texts: Annotated[Path, typer.Option(help="The texts to score.")],
    out: RunFolder,
    tuning: Tuning,
    common: Common,
    revisions: Annotated[str | None, typer.Option(help="Such as step1000,step8000,step143000.")] = None,
    dims: Dims = None,
    sample: Annotated[int, typer.Option(min=1, help="Pieces of text to use.")] = 32,
    tokenizer: Annotated[str | None, typer.Option(help="For checkpoints saved without one.")] = None,
) -> None:
    """Follow outlier dimensions through a series of checkpoints."""
    result = mf.training.emergence(
        checkpoints[0] if len(checkpoints) == 1 else checkpoints,
        texts,
        out,
        revisions=listed(revisions),
        dims=dimensions(dims),
        seeds=common.seed,
        tokenizer=tokenizer,
        sample=sample,
        seed=common.seed,
        **tuning.if_asked(),
        **common.job,
    )
    _finish("emergence", result, out, common)
