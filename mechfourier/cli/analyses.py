"""The commands that examine a model."""

import operator
import random
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mechfourier as mf
from mechfourier.cli.only import FourierOnly, OutliersOnly
from mechfourier.cli.shared import (
    AsJson,
    Device,
    DeviceMap,
    Dims,
    Dtype,
    Force,
    Out,
    Seed,
    check_exists,
    delivering,
    destination,
    listed,
    placement,
    whole_numbers,
)

if TYPE_CHECKING:
    from mechfourier.data import Task
    from mechfourier.data.problems import Problems

_LIMIT = 256
_DIGIT_LIMIT = 100  # Few-shot prompts in digits take several times the tokens, and two digits are studied.

Model = Annotated[str, typer.Argument(help="gpt2-addition, a hub name, or a model's or a run's folder.")]
TaskName = Annotated[str | None, typer.Option(help="addition, subtraction, multiplication, or addition-mod-M.")]
Templates = Annotated[list[str] | None, typer.Option("--template", help="A prompt with {a} and {b}. Repeatable.")]
ProblemFile = Annotated[Path | None, typer.Option("--problems", help="Your own: columns prompt and answer.")]
MaxOperand = Annotated[int | None, typer.Option(min=4, help="Operands run from 0 to this. By default 260.")]


def task_from(name: str, templates: list[str] | None, max_operand: int | None, min_operand: int = 0) -> "Task":
    from mechfourier.data.tasks import named_task

    options: dict[str, Any] = {}
    if templates:
        options["templates"] = templates
    if max_operand is not None:
        options["operands"] = range(min_operand, max_operand + 1)
    elif min_operand:
        raise mf.InputError("--min-operand needs --max-operand too.")
    return named_task(name, **options)


def own_problems(path: Path, *task_options: object) -> "Problems":
    if any(task_options):
        raise mf.InputError("--problems takes the place of --task, --template and --max-operand. Leave those out.")
    return mf.read_problems(path)


def _split(problems: "Problems", shots: int, limit: int, seed: int) -> list["Problems"]:
    """Up to `limit` problems to test, as many to validate on and the rest to fit on, after `shots` solved examples."""
    if shots >= len(problems):
        raise mf.InputError(f"--shots {shots} would use up all {len(problems)} problems as examples. Ask for fewer.")
    order = random.Random(seed).sample(range(len(problems)), len(problems))
    examples, rest = problems[order[:shots]], order[shots:]
    parts = sorted(rest[:limit]), sorted(rest[limit : 2 * limit]), rest[2 * limit :]
    return [problems[rows].with_examples(examples) for rows in parts]


def _splits_of(task: "Task", limit: int) -> list["Problems"]:
    return [task.test[:limit], task.validation[:limit], task.train]


def fourier(
    model: Model,
    task: TaskName = None,
    template: Templates = None,
    min_operand: Annotated[int, typer.Option(min=0, help="With --max-operand, operands start from this.")] = 0,
    max_operand: MaxOperand = None,
    problem_file: ProblemFile = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use at most this many problems. Usually 256.")] = None,
    shots: Annotated[int | None, typer.Option(min=0, help="Solved examples before each prompt.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use the tokenizer's chat template.")] = False,
    only: FourierOnly = None,
    adapter: Annotated[str | None, typer.Option(help="A PEFT adapter to merge in.")] = None,
    convention: Annotated[str, typer.Option(help="exact or paper.")] = "exact",
    numbers: Annotated[int | None, typer.Option(help="The size of the number space.")] = None,
    dtype: Dtype = None,
    out: Out = None,
    as_json: AsJson = False,
    device: Device = None,
    device_map: DeviceMap = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Run every Fourier analysis that applies to a model.

    Unless you say which problems to use, it first finds a prompt and a range of operands in which the model can add.
    """
    from mechfourier.data.spelling import find_spelling
    from mechfourier.models.backends import backend_of
    from mechfourier.suites.fourier import ANALYSES, check_tokenizer, plan
    from mechfourier.suites.runner import check_used

    target = destination(out, "fourier", force)
    names = plan(listed(only), convention=convention, numbers=numbers)
    shaping_problems = {
        "--task": task,
        "--template": template,
        "--min-operand": min_operand,
        "--max-operand": max_operand,
        "--problems": problem_file,
        "--shots": shots,
        "--chat": chat,
    }
    for flag, is_given in (shaping_problems | {"--limit": limit not in (None, _LIMIT)}).items():
        if is_given:
            check_used(ANALYSES, names, "problems", flag)

    if problem_file is None:
        made = task_from(task or "addition", template, max_operand, min_operand)
        splits = _splits_of(made.few_shot(shots or 0, seed=seed), limit or _LIMIT)
    else:
        splits = _split(
            own_problems(problem_file, task, template, min_operand, max_operand), shots or 0, limit or _LIMIT, seed
        )
    if chat:
        splits = [problems.as_chat() for problems in splits]

    loaded = mf.load(model, adapter=adapter, dtype=dtype, **placement(device, device_map))
    if not backend_of(loaded).has_tokenizer:
        raise mf.InputError(f"{model} has no tokenizer, so it cannot read text. Use the command mechfourier modular.")
    check_tokenizer(loaded, convention=convention, numbers=numbers)
    is_left_open = shots is None and not any(shaping_problems.values())
    needs_problems = any("problems" in ANALYSES[name].takes for name in names)
    with delivering(target, as_json, by_name=only is not None) as output:
        if is_left_open and needs_problems and backend_of(loaded).head == "causal":
            search = mf.fourier.find_prompt(loaded, numbers=numbers, seed=seed)
            output.add(mf.Report({"prompt": search}))
            usual = _DIGIT_LIMIT if find_spelling(loaded.tokenizer, numbers).by_digit else _LIMIT
            splits = _splits_of(search.task(), limit or usual)
        test, validation, train = splits
        results = mf.analyse_fourier(
            loaded,
            test,
            validation=validation or None,
            train=train or None,
            only=listed(only),
            convention=convention,
            numbers=numbers,
            seed=seed,
        )
        output.add(results)


def outliers(
    model: Model,
    data: Annotated[
        Path | None,
        typer.Option(help="Texts, a labelled table, FASTA, or a folder of images or audio. By default, bundled texts."),
    ] = None,
    counts: Annotated[
        list[Path] | None, typer.Option(help="Token counts. Repeat to add. By default, --data's.")
    ] = None,
    corpus: Annotated[Path | None, typer.Option(help="Count tokens in this corpus, of any size.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="That of --data, --counts and --corpus. By default it is detected.")
    ] = None,
    dims: Dims = None,
    only: OutliersOnly = None,
    sample: Annotated[int, typer.Option(min=1, help="Pieces of the data to use.")] = 32,
    max_tokens: Annotated[int, typer.Option(help="Split texts into pieces of this length.")] = 64,
    dtype: Dtype = None,
    out: Out = None,
    as_json: AsJson = False,
    device: Device = None,
    device_map: DeviceMap = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Find a model's outlier dimensions, massive activations and super weights, and what breaks in int8."""
    from mechfourier.data.sources import as_data
    from mechfourier.models.backends import backend_of
    from mechfourier.outliers.dimensions.zeroing import checked_dims
    from mechfourier.suites.outliers import own_texts, plan

    target, chosen = destination(out, "outliers", force), whole_numbers("--dims", dims)
    plan(
        listed(only),
        has_data=True,  # Only the model can tell whether the bundled texts will serve.
        has_dims=chosen is not None,
        has_counts=bool(counts or corpus),
        sample=sample,
        max_tokens=max_tokens,
    )
    check_exists(data, corpus)
    if encoding is not None and not (data or counts or corpus):
        raise mf.InputError("--encoding is that of --data, --counts and --corpus, but none is given. Leave it out.")
    tables = [mf.read_counts(path, encoding=encoding) for path in counts or ()]
    loaded = mf.load(model, dtype=dtype, **placement(device, device_map))
    examples = own_texts(loaded) if data is None else as_data(data, backend_of(loaded).modality, encoding)
    if corpus is not None:
        if chosen is not None:  # Counting may take hours.
            checked_dims(backend_of(loaded), chosen)
        tables.append(mf.count_tokens(loaded, corpus, encoding=encoding))
    with delivering(target, as_json, by_name=only is not None) as output:
        results = mf.analyse_outliers(
            loaded,
            examples,
            dims=chosen,
            counts=reduce(operator.add, tables) if tables else None,
            only=listed(only),
            sample=sample,
            max_tokens=max_tokens,
            seed=seed,
        )
        output.add(results)


def report(
    results: Annotated[list[Path], typer.Argument(help="Saved results (.safetensors).")],
    out: Out = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Gather saved results into one report. It needs no model."""
    target = destination(out, "report", force)
    loaded = {f"{number}-{path.stem}": mf.load_result(path) for number, path in enumerate(results, 1)}
    with delivering(target, as_json) as output:
        output.add(mf.Report(loaded))
