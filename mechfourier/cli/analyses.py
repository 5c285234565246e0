"""The commands that examine a model."""

import gc
import random
from pathlib import Path
from typing import Annotated, Any

import typer

import mechfourier as mf
from mechfourier.cli.shared import (
    AsJson,
    Device,
    Dims,
    Dtype,
    Force,
    Only,
    Out,
    Seed,
    deliver,
    destination,
    listed,
    whole_numbers,
)

Model = Annotated[str, typer.Argument(help="gpt2-addition, a hub name, or a model's or a run's folder.")]
TaskName = Annotated[str | None, typer.Option(help="addition, subtraction, multiplication, or addition-mod-M.")]
Templates = Annotated[list[str] | None, typer.Option("--template", help="A prompt with {a} and {b}. Repeatable.")]
ProblemFile = Annotated[Path | None, typer.Option("--problems", help="Your own: columns prompt and answer.")]
MaxOperand = Annotated[int | None, typer.Option(min=4, help="Operands run from 0 to this. By default 260.")]


def task_from(name: str, templates: list[str] | None, max_operand: int | None) -> Any:
    from mechfourier.data.tasks import named_task

    options = {"templates": templates, "operands": max_operand and range(max_operand + 1)}
    return named_task(name, **{key: value for key, value in options.items() if value})


def own_problems(path: Path, *task_options: Any) -> Any:
    if any(task_options):
        raise mf.InputError("--problems takes the place of --task, --template and --max-operand. Leave those out.")
    return mf.read_problems(path)


def demo(out: Out = None, as_json: AsJson = False, device: Device = None, seed: Seed = 0, force: Force = False) -> None:
    """Watch GPT-2 add with Fourier features, and BERT break without two dimensions."""
    target = destination(out, "demo", force)
    model, problems = mf.load("gpt2-addition", device=device), mf.addition().test[:256]
    lens = mf.fourier_lens(model, problems)
    results = {
        "lens": lens,
        "accuracy_by_layer": lens.by_layer,
        "reconstruction": mf.fourier.reconstruct(model, mf.Problems(["Put together 15 and 93. Answer:"], [108])),
        "ablation": mf.ablate(model, problems, controls=2, seed=seed),
    }
    del model
    gc.collect()
    bert, texts = mf.load("google-bert/bert-base-uncased", device=device), mf.sample_texts()
    results["outliers"] = found = mf.find_outliers(bert, texts, seed=seed)
    if found.dims:
        results["damage"] = mf.outliers.dim_damage(bert, texts, found.dims, controls=1, seed=seed)
    deliver(
        mf.Report(results, title="GPT-2 adds with Fourier features; BERT leans on outlier dimensions"), target, as_json
    )


def fourier(
    model: Model,
    task: TaskName = None,
    template: Templates = None,
    max_operand: MaxOperand = None,
    problem_file: ProblemFile = None,
    limit: Annotated[int, typer.Option(min=1, help="Use at most this many problems.")] = 256,
    shots: Annotated[int, typer.Option(min=0, help="Solved examples before each prompt.")] = 0,
    chat: Annotated[bool, typer.Option("--chat", help="Use the tokenizer's chat template.")] = False,
    only: Only = None,
    adapter: Annotated[str | None, typer.Option(help="A PEFT adapter to merge in.")] = None,
    convention: Annotated[str, typer.Option(help="exact or paper.")] = "exact",
    numbers: Annotated[int | None, typer.Option(help="The size of the number space.")] = None,
    dtype: Dtype = None,
    out: Out = None,
    as_json: AsJson = False,
    device: Device = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Run every Fourier analysis that applies to a model."""
    target = destination(out, "fourier", force)
    if problem_file is None:
        made = task_from(task or "addition", template, max_operand).few_shot(shots, seed=seed)
        splits = [made.test[:limit], made.validation[:limit]]
    else:
        own = own_problems(problem_file, task, template, max_operand)
        order = random.Random(seed).sample(range(len(own)), len(own))
        examples, chosen, spare = order[:shots], order[shots : shots + limit], order[shots + limit :][:limit]
        splits = [own[sorted(rows)].with_examples(own[examples]) for rows in (chosen, spare)]
    problems, validation = (split.as_chat() if chat else split for split in splits)
    loaded = mf.load(model, adapter=adapter, device=device, dtype=dtype)
    options: Any = {"only": listed(only), "convention": convention, "numbers": numbers, "seed": seed}
    deliver(mf.analyse_fourier(loaded, problems, validation=validation or None, **options), target, as_json)


def outliers(
    model: Model,
    data: Annotated[
        Path | None, typer.Option(help="Texts, a labelled table, FASTA, or a folder of images or audio.")
    ] = None,
    counts: Annotated[
        list[Path] | None, typer.Option(help="Token counts. Repeat to add. By default, --data's.")
    ] = None,
    corpus: Annotated[Path | None, typer.Option(help="Count tokens in this corpus, of any size.")] = None,
    dims: Dims = None,
    only: Only = None,
    sample: Annotated[int, typer.Option(min=1, help="Pieces of the data to use.")] = 32,
    max_tokens: Annotated[int, typer.Option(help="Split texts into pieces of this length.")] = 64,
    dtype: Dtype = None,
    out: Out = None,
    as_json: AsJson = False,
    device: Device = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Find a model's outlier dimensions: how much they matter, where, and what they track."""
    target, chosen = destination(out, "outliers", force), whole_numbers("--dims", dims)
    tables = [mf.read_counts(path) for path in counts or ()]
    loaded = mf.load(model, device=device, dtype=dtype)
    tables += [mf.count_tokens(loaded, corpus)] if corpus else []
    total = sum(tables[1:], tables[0]) if tables else None
    options: Any = {"only": listed(only), "sample": sample, "max_tokens": max_tokens, "seed": seed}
    deliver(mf.analyse_outliers(loaded, data, dims=chosen, counts=total, **options), target, as_json)


def report(
    results: Annotated[list[Path], typer.Argument(help="Saved results (.safetensors).")],
    out: Out = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Gather saved results into one report. It needs no model."""
    target = destination(out, "report", force)
    deliver(mf.Report({f"{n}-{path.stem}": mf.load_result(path) for n, path in enumerate(results, 1)}), target, as_json)
