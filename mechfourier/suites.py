"""Every analysis that applies to a model, in one call."""

from collections.abc import Callable, Iterable
from typing import Any

from mechfourier import fourier, outliers
from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError, MechFourierError, check_choice
from mechfourier.core.options import progress
from mechfourier.core.result import Result
from mechfourier.data.counts import Counts, count_tokens
from mechfourier.data.problems import Problems
from mechfourier.data.sources import as_data
from mechfourier.data.spelling import Numbers, find_spelling
from mechfourier.evaluation.answers import COMPETENT, prepare
from mechfourier.evaluation.score import evaluate
from mechfourier.fourier.transform import CONVENTIONS
from mechfourier.models.anatomy import Anatomy
from mechfourier.outliers.zeroing import checked_dims
from mechfourier.patching import patched
from mechfourier.report import Report

_FOLLOWED_DIMS = 4


def _run(title: str, analyses: dict[str, Callable[[], Result]], only: Iterable[str] | None) -> Report:
    """An analysis that cannot apply is skipped with its reason, unless it was asked for by name."""
    names = list(analyses) if only is None else [only] if isinstance(only, str) else list(only)
    for name in names:
        check_choice("only", name, analyses)
    results, skipped = {}, {}
    for name in progress(names, "Analyses"):
        try:
            results[name] = analyses[name]()
        except MechFourierError as error:
            if only is not None:
                raise
            skipped[name] = str(error)
    return Report(results, title=title, skipped=skipped)


def analyse_fourier(
    model: Any,
    problems: Problems,
    *,
    validation: Problems | None = None,
    only: Iterable[str] | None = None,
    convention: str = "exact",
    numbers: Numbers = None,
    seed: int = 0,
) -> Report:
    """The Fourier analyses that apply to this model, and why the others do not.

    Args:
        model: A TransformerLens model.
        problems: What to read and score. A few hundred are enough.
        validation: Other problems, for choosing the smallest set of periods and for the modules' means.
        only: Run just these, by their names in the report.
        convention: For the lens, the ablation and the analyses of one prompt.
        numbers: As in `fourier_lens`.
        seed: Fixes the controls.
    """
    check_choice("convention", convention, CONVENTIONS)
    anatomy, kept = Anatomy(model), dict[str, Any]()
    spelling = find_spelling(anatomy.tokenizer, numbers)
    if anatomy.head == "causal":
        prepare(anatomy, problems, numbers)  # So that bad problems are an error, and not twenty skipped analyses.
    space: Any = {"numbers": numbers}
    written: Any = {"numbers": numbers, "convention": convention}

    def lens() -> Any:
        if "lens" not in kept:
            kept["lens"] = (
                fourier.digit_lens(model, problems)
                if spelling.by_digit
                else fourier.fourier_lens(model, problems, **written)
            )
        return kept["lens"]

    def capable() -> Problems:
        if spelling.by_digit:
            raise InputError("This needs numbers that are single tokens, and this tokenizer writes digit by digit.")
        if lens().accuracy < COMPETENT and only is None:
            raise InputError(f"The model is right on only {lens().accuracy:.1%}, so there is no mechanism to test.")
        return problems

    def peaks() -> list[int]:
        capable()
        if lens().peaks().empty:
            raise InputError("The lens finds no peak, so there is no period to test.")
        return sorted(set(lens().peaks()["component"]), reverse=True)

    def errors_under(intervention: Any) -> Result:
        capable()
        with patched(model, intervention):
            return fourier.error_analysis(model, problems, **space)

    def other_problems() -> Problems:
        if validation is None:
            raise InputError("This needs validation problems beside the test problems.")
        return validation

    def one_problem() -> Problems:
        if spelling.by_digit:
            capable()
        return problems[int(lens().problems[0])]

    analyses: dict[str, Callable[[], Result]] = {
        "tokenizer": lambda: fourier.audit_tokenizer(model),
        "score": lambda: evaluate(model, problems, **space),
        "lens": lens,
        "accuracy_by_layer": lambda: lens().by_layer,
        "number_logits": lambda: fourier.number_logits(model, one_problem(), **written),
        "reconstruction": lambda: fourier.reconstruct(model, one_problem(), **written),
        "attribution": lambda: fourier.attribute(model, capable(), **space),
        "ablation": lambda: fourier.ablate(model, capable(), seed=seed, **written),
        "errors": lambda: fourier.error_analysis(model, problems, **space),
        "errors_without_low_mlp": lambda: errors_under(fourier.high_pass(sites="mlp", **written)),
        "errors_without_high_attn": lambda: errors_under(fourier.low_pass(sites="attn", **written)),
        "single_pass": lambda: fourier.single_pass_analysis(model, capable(), mean_from=validation, **space),
        "causal_map": lambda: fourier.causal_map(model, problems, components=peaks(), seed=seed, **space),
        "minimal_periods": lambda: fourier.minimal_periods(model, other_problems(), capable(), seed=seed, **space),
        "steering": lambda: fourier.steering_test(model, problems, components=peaks(), seed=seed, **space),
        "heads": lambda: fourier.head_lens(model, capable(), **space),
        "neurons": lambda: fourier.period_neurons(model, capable(), 2, seed=seed, **space),
        "embeddings": lambda: fourier.embedding_spectrum(model, **space),
        "clusters": lambda: fourier.embedding_clusters(model, seed=seed, **space),
        "operand_spectrum": lambda: fourier.operand_spectrum(model),
        "helix": lambda: fourier.fit_helix(model, seed=seed),
        "probes": lambda: fourier.probe_residues(model, seed=seed),
    }
    return _run(f"Fourier features in {anatomy.name}", analyses, only)


def analyse_outliers(
    model: Any,
    data: Any = None,
    *,
    dims: Indices | None = None,
    counts: Counts | None = None,
    only: Iterable[str] | None = None,
    sample: int = 32,
    max_tokens: int = 64,
    seed: int = 0,
) -> Report:
    """Whether a model has outlier dimensions, how much they matter, where, and what they track.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: As in `find_outliers`. Without it, only the weights are examined.
        dims: The dimensions to follow up. By default, up to four of the outliers that are found.
        counts: Token counts. By default, those of all of `data`.
        only: Run just these, by their names in the report.
        sample: As in `find_outliers`.
        max_tokens: Likewise.
        seed: Likewise.
    """
    anatomy, options = Anatomy(model), dict[str, Any](sample=sample, max_tokens=max_tokens, seed=seed)
    title = f"Outlier dimensions in {anatomy.name}"
    if data is None:
        return _run(
            title,
            {"outliers": lambda: outliers.find_outliers(model), "weights": lambda: outliers.norm_weights(model)},
            only or ["outliers"],
        )
    data, given = as_data(data, anatomy.modality), None if dims is None else checked_dims(anatomy, dims)
    found: Any = (
        None
        if given and only is not None and "outliers" not in only
        else outliers.find_outliers(model, data, **options)
    )

    def followed() -> list[int]:
        if not (given or found.dims):
            raise InputError("No outlier was found to follow up. Choose dimensions with dims= (--dims).")
        return given or found.dims[:_FOLLOWED_DIMS]

    def counted() -> Counts:
        nonlocal counts
        if anatomy.modality != "text":
            raise InputError(f"Token frequency needs a model of text, but this one takes {anatomy.modality}.")
        counts = counts or count_tokens(model, getattr(data, "texts", data))
        return counts

    def short_example() -> Any:
        if anatomy.modality != "text":
            return data.take([0])
        texts = getattr(data, "texts", data)
        return next((text for text in texts if len(text) > 150), texts[0])[:150]

    analyses: dict[str, Callable[[], Result]] = {
        "outliers": lambda: found,
        "weights": lambda: outliers.norm_weights(model),
        "damage": lambda: outliers.dim_damage(
            model, data, followed(), methods=("mean", "clamp", "zero"), controls=1, **options
        ),
        "layer_damage": lambda: outliers.layer_damage(model, data, followed()[:2], **options),
        "channels": lambda: outliers.channel_ranges(model, data, **options),
        "frequency": lambda: outliers.frequency_correlation(model, data, followed(), counted(), **options),
        "predicted_frequency": lambda: outliers.prediction_frequency(model, data, followed(), counted(), **options),
        "predicted_tags": lambda: outliers.prediction_tags(model, data, followed(), **options),
        "attention_maps": lambda: outliers.attention_maps(model, short_example(), followed(), seed=seed),
        "attention": lambda: outliers.attention_correlation(model, data, followed(), **options),
        "anisotropy": lambda: outliers.anisotropy(model, data, followed(), **options),
        "rare_and_frequent": lambda: outliers.frequency_geometry(model, data, followed(), counted(), **options),
        "positions": lambda: outliers.position_profile(model, data, followed(), **options),
    }
    if anatomy.modality == "text" and len(anatomy.tokenizer) < 100 and only is None:
        del analyses["predicted_tags"]  # An alphabet of amino acids has no parts of speech.
    return _run(title, analyses, only)
