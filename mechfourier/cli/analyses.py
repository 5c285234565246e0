"""The commands that examine a model."""

import json
import operator
import random
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

import typer

import mechfourier as mf
from mechfourier.cli.only import FourierOnly, OutliersOnly
from mechfourier.cli.shared import (
    AsJson,
    Common,
    DeviceMap,
    Dims,
    Dtype,
    Force,
    Out,
    check_exists,
    delivering,
    destination,
    dimensions,
    is_main_process,
    listed,
)
from mechfourier.cli.tasks import Arithmetic, splits_of

_LIMIT = 256
_DIGIT_LIMIT = 100  # Few-shot prompts in digits take several times the tokens, and two digits are studied.

Model = Annotated[str, typer.Argument(help="gpt2-addition, a hub name, or a model's or a run's folder.")]


def fourier(
    model: Model,
    arithmetic: Arithmetic,
    common: Common,
    min_operand: Annotated[int, typer.Option(min=0, help="With --max-operand, operands start from this.")] = 0,
    limit: Annotated[int | None, typer.Option(min=1, help="Use at most this many problems. Usually 256.")] = None,
    shots: Annotated[int | None, typer.Option(min=0, help="Solved examples before each prompt.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use the tokenizer's chat template.")] = False,
    only: FourierOnly = None,
    adapter: Annotated[str | None, typer.Option(help="A PEFT adapter to merge in.")] = None,
    convention: Annotated[str, typer.Option(help="exact or paper.")] = "exact",
    numbers: Annotated[int | None, typer.Option(help="The size of the number space.")] = None,
    dtype: Dtype = None,
    out: Out = None,
    device_map: DeviceMap = None,
) -> None:
    """Trace the circuit with which a model adds, and run every Fourier analysis that applies to it.

    Unless you say which problems to use, it first finds a prompt and a range of operands in which the model can add.
    """
    from mechfourier.data.spelling import find_spelling
    from mechfourier.models.backends import backend_of
    from mechfourier.suites.fourier import ANALYSES, check_tokenizer, plan
    from mechfourier.suites.runner import check_used

    target, seed = destination(out, "fourier", common.force), common.seed
    options: dict[str, Any] = {"only": listed(only), "convention": convention, "numbers": numbers}
    names = plan(**options)
    shaping_problems = vars(arithmetic) | {"min_operand": min_operand, "shots": shots, "chat": chat}
    for option, is_given in (shaping_problems | {"limit": limit not in (None, _LIMIT)}).items():
        if is_given:
            check_used(ANALYSES, names, "problems", f"--{option.replace('_', '-')}")
    splits = splits_of(arithmetic.read("addition", min_operand), limit or _LIMIT, shots or 0, seed)
    if chat:
        splits = [problems.as_chat() for problems in splits]

    loaded = mf.load(model, adapter=adapter, dtype=dtype, **common.placement(device_map))
    if not backend_of(loaded).has_tokenizer:
        raise mf.InputError(f"{model} has no tokenizer, so it cannot read text. Use the command mechfourier modular.")
    check_tokenizer(loaded, convention=convention, numbers=numbers)
    is_left_open = shots is None and not any(shaping_problems.values())
    needs_problems = any("problems" in ANALYSES[name].takes for name in names)
    with delivering(target, common.as_json, by_name=only is not None) as output, ExitStack() as last:
        if is_left_open and needs_problems and backend_of(loaded).head == "causal":
            search = mf.fourier.find_prompt(loaded, numbers=numbers, seed=seed)
            last.callback(lambda: output.add(mf.Report({"prompt": search}, title=output.report.title)))
            usual = _DIGIT_LIMIT if find_spelling(loaded.tokenizer, numbers).by_digit else _LIMIT
            splits = splits_of(search.task(), limit or usual)
        test, validation, train = splits
        output.add(
            mf.analyse_fourier(loaded, test, validation=validation or None, train=train or None, seed=seed, **options)
        )


def modular(
    model: Annotated[str, typer.Argument(help="A grokking run, or weights beside a TransformerLens config.json.")],
    common: Common,
    modulus: Annotated[int | None, typer.Option(help="By default the run's, or else the number of logits.")] = None,
    operation: Annotated[str | None, typer.Option(help="addition, subtraction or multiplication.")] = None,
    equals: Annotated[int | None, typer.Option(help="The id of '='. By default the modulus, if it is a token.")] = None,
    sign: Annotated[int | None, typer.Option(help="The id of a token between the operands.")] = None,
    only: FourierOnly = None,
    out: Out = None,
) -> None:
    """Measure a model of modular arithmetic on every pair, and run the Fourier analyses on a sample."""
    from mechfourier.data.run_record import read_record
    from mechfourier.models.backends import backend_of
    from mechfourier.suites.fourier import plan

    target, seed = destination(out, "modular", common.force), common.seed
    plan(listed(only), convention="exact", numbers=None)
    loaded = mf.load(model, device=common.device)
    backend, recorded = backend_of(loaded), read_record(Path(model).expanduser()).get("settings", {})
    if modulus is None:
        if backend.vocab_size == backend.n_logits and backend.context > 2 and not backend.has_tokenizer:
            raise mf.InputError(f"The last of this model's {backend.n_logits} logits may be for '='. Give --modulus.")
        modulus = backend.n_logits
    arithmetic: dict[str, Any] = {"equals": equals, "sign": sign}
    arithmetic["operation"] = operation or recorded.get("operation", "addition")
    problems = mf.fourier.modular_problems(loaded, modulus, **arithmetic)
    rows = random.Random(seed).sample(range(len(problems)), min(len(problems), 2 * _LIMIT))
    test, validation = problems[rows[::2]], problems[rows[1::2]]
    with delivering(target, common.as_json, by_name=only is not None) as output:
        output.add(mf.Report({"modular": mf.fourier.modular_analysis(loaded, modulus, seed=seed, **arithmetic)}))
        output.add(
            mf.analyse_fourier(loaded, test, validation=validation, only=listed(only), numbers=modulus, seed=seed)
        )


def outliers(
    model: Model,
    common: Common,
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
    formats: Annotated[
        str | None, typer.Option("--formats", "--format", help="Those to choose from, such as Q4_0,Q8_0 or FP8.")
    ] = None,
    mean_bits: Annotated[float | None, typer.Option(help="The recipe's size. Alone, it is for llama.cpp.")] = None,
    budget: Annotated[float | None, typer.Option(help="In place of a size, the KL divergence to accept.")] = None,
    sample: Annotated[int, typer.Option(min=1, help="Pieces of the data to use.")] = 32,
    max_tokens: Annotated[int, typer.Option(help="Split texts into pieces of this length.")] = 64,
    dtype: Dtype = None,
    out: Out = None,
    device_map: DeviceMap = None,
) -> None:
    """Find a model's outlier dimensions, massive activations and super weights, and a recipe to quantise it by."""
    from mechfourier.data.sources import as_data
    from mechfourier.models.backends import backend_of
    from mechfourier.outliers.dimensions.zeroing import checked_dims
    from mechfourier.suites.outliers import own_texts, plan

    target, chosen = destination(out, "outliers", common.force), dimensions(dims)
    options: dict[str, Any] = {"only": listed(only), "dims": chosen, "sample": sample, "max_tokens": max_tokens}
    options |= {"formats": listed(formats), "mean_bits": mean_bits, "budget": budget}
    # Only the model can tell whether the bundled texts will serve as data.
    plan(has_data=True, has_counts=bool(counts or corpus), **options)
    check_exists(data, corpus)
    if encoding is not None and not (data or counts or corpus):
        raise mf.InputError("--encoding is that of --data, --counts and --corpus, but none is given. Leave it out.")
    tables = [mf.read_counts(path, encoding=encoding) for path in counts or ()]
    loaded = mf.load(model, dtype=dtype, **common.placement(device_map))
    examples = own_texts(loaded) if data is None else as_data(data, backend_of(loaded).modality, encoding)
    if corpus is not None:
        if chosen is not None:  # Counting may take hours.
            checked_dims(backend_of(loaded), chosen)
        tables.append(mf.count_tokens(loaded, corpus, encoding=encoding))
    with delivering(target, common.as_json, by_name=only is not None) as output:
        counted = reduce(operator.add, tables) if tables else None
        output.add(mf.analyse_outliers(loaded, examples, counts=counted, seed=common.seed, **options))
    damage: Any = output.report.get("quantization")
    if damage is not None and damage.advised and not common.as_json and is_main_process():
        print(f"\n{damage.advice()} {_to_paste(damage, target)}")


def _to_paste(damage: Any, out: Path) -> str:
    try:
        tool, made = damage.provenance["tool"], damage.export()
    except mf.InputError as error:
        return f"It cannot be exported. {error}"
    if tool == "torchao" and (saved := out / "quantization.safetensors").exists():  # Its configuration is an object.
        made = f"quantize_(model, mf.load_result({str(saved)!r}).export(), filter_fn=None)"
    return f"For {tool}:\n\n{json.dumps(made) if isinstance(made, dict) else made}"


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
