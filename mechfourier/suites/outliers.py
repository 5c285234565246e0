"""Every analysis of outliers that applies to a model."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from operator import methodcaller
from typing import Any

import pandas as pd

from mechfourier import outliers
from mechfourier.core.edit import Indices, Point
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result
from mechfourier.data.counts import Counts, count_tokens
from mechfourier.data.sources import as_data
from mechfourier.data.texts import sample_texts
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.record import model_facts
from mechfourier.outliers.advice import outlier_verdict
from mechfourier.outliers.dimensions.zeroing import checked_dims
from mechfourier.outliers.quantization.damage import SAMPLE, formats_for
from mechfourier.outliers.quantization.ladder import Ladder
from mechfourier.report import Report
from mechfourier.study import Study
from mechfourier.suites import runner
from mechfourier.suites.runner import Analysis

_SAMPLE, _MAX_TOKENS = 32, 64
_FOLLOWED_DIMS, _FOLLOWED_BY_LAYER = 4, 2
_EXAMPLE_LENGTH = 150
_SMALLEST_LANGUAGE = 100
"""A vocabulary smaller than this is an alphabet, say of amino acids, and has no parts of speech."""
_DEEP = 24
_SLOW = ("layer_damage", "predicted_frequency", "predicted_tags")
"""Each takes dozens of passes and adds nothing to the verdict, so a model deeper than `_DEEP` gets it on request."""
_OWN_TEXTS = 16

Need = Callable[[Backend], object]


@dataclass(frozen=True)
class Inputs:
    """The suite's inputs, and what several of its analyses share."""

    backend: Backend
    data: Any
    given_dims: list[int] | None
    given_counts: Counts | None
    sample: int
    max_tokens: int
    seed: int
    goal: dict[str, Any]

    @property
    def model(self) -> Any:
        return self.backend.model

    def on_sample(self, analysis: Callable[..., Any], *arguments: object, **options: object) -> Any:
        """Run an analysis on the same pieces of the data as every other."""
        sampling = {"sample": self.sample, "seed": self.seed}
        if self.backend.modality == "text":
            sampling["max_tokens"] = self.max_tokens
        return analysis(self.model, self.data, *arguments, **sampling | options)

    @cached_property
    def found(self) -> outliers.Outliers:
        return self.on_sample(outliers.find_outliers)

    def dims(self, most: int = _FOLLOWED_DIMS) -> list[int]:
        """All the dimensions that were given, or else the `most` worst outliers."""
        if self.given_dims is not None:
            return self.given_dims
        if not self.found.dims:
            raise InputError("No outlier was found to follow up. Choose dimensions with dims= (--dims).")
        return self.found.dims[:most]

    @property
    def texts(self) -> Any:
        return getattr(self.data, "texts", self.data)

    @cached_property
    def counts(self) -> Counts:
        return count_tokens(self.model, self.texts) if self.given_counts is None else self.given_counts

    def short_example(self) -> Any:
        if self.backend.modality != "text":
            return self.data.take([0])
        long_enough = (text for text in self.texts if len(text) > _EXAMPLE_LENGTH)
        return next(long_enough, self.texts[0])[:_EXAMPLE_LENGTH]


# What an analysis needs of a model. Each raises without running it.


def _norms(backend: Backend) -> None:
    outliers.zero_dims(0).hooks(backend.model)


def _neurons(backend: Backend) -> None:
    backend.tap(Point("neuron", backend.n_layers - 1))


def _patterns(backend: Backend) -> None:
    for point in backend.points(["pattern"]):
        backend.tap(point)


def _takes(modality: str, backend: Backend) -> None:
    if backend.modality != modality:
        raise InputError(f"This analysis is for a model of {modality}, but {backend.name} takes {backend.modality}.")


def _tagger(_backend: Backend) -> None:
    if not find_spec("spacy") or not find_spec("en_core_web_sm"):  # To load them takes seconds.
        outliers.spacy_tagger()


_unfolded = methodcaller("require_unfolded", "This analysis")
_linear_layers = methodcaller("linear_layers")
_predictions = methodcaller("require_head", "Predicting tokens", "masked", "causal")
_text, _images = partial(_takes, "text"), partial(_takes, "image")
_ON_SAMPLE = ("sample", "max_tokens")
_ON_DIMS = (*_ON_SAMPLE, "dims")


def _analysis(run: Callable[[Inputs], Result], takes: Collection[str], *needs: Need) -> Analysis[Inputs]:
    return Analysis(run, takes, lambda s: [need(s.backend) for need in needs])


def _of_sample(analysis: Callable[..., Result], *needs: Need) -> Analysis[Inputs]:
    return _analysis(lambda s: s.on_sample(analysis), _ON_SAMPLE, *needs)


def _of_dims(analysis: Callable[..., Result], *needs: Need, most: int = _FOLLOWED_DIMS) -> Analysis[Inputs]:
    return _analysis(lambda s: s.on_sample(analysis, s.dims(most)), _ON_DIMS, *needs)


def _of_dims_and_counts(analysis: Callable[..., Result], *needs: Need) -> Analysis[Inputs]:
    return _analysis(lambda s: s.on_sample(analysis, s.dims(), s.counts), (*_ON_DIMS, "counts"), _text, *needs)


def _damage(given: Inputs) -> outliers.Damage:
    """Zeroing beside its controls, after the two milder removals, which get none."""
    zero = given.on_sample(outliers.dim_damage, given.dims(), test_each=False)
    milder = given.on_sample(outliers.dim_damage, given.dims(), methods=("mean", "clamp"), controls=0)
    table = pd.concat([milder.table, zero.table.iloc[1:]], ignore_index=True)
    examples = pd.concat([milder.examples, zero.examples.query("removed != 'none'")], ignore_index=True)
    return replace(zero, table=table, examples=examples)


def _experts(backend: Backend) -> list[str]:
    return [layer.name for layer in backend.linear_layers() if not layer.products]


def _quantization(given: Inputs) -> outliers.QuantizationDamage:
    """By itself it does not wait for the search for outliers. It may use more of the data than the others do."""
    dims = given.dims() if given.given_dims or ("found" in vars(given) and given.found.dims) else None
    experts, sample = _experts(given.backend), SAMPLE if given.sample == _SAMPLE else given.sample
    result = given.on_sample(outliers.quantization_damage, **given.goal, keep=experts, dims=dims, sample=sample)
    if not experts:
        return result
    note = f"{len(experts)} modules, such as {experts[-1]}, are no plain linear layers and were not rounded."
    return replace(result, notes=[*result.notes, note])


def _massive_dims(given: Inputs) -> outliers.MassiveDims:
    counts = given.counts if given.backend.modality == "text" else None
    return given.on_sample(outliers.massive_dims, counts, outliers=given.found)


def _patches(given: Inputs) -> outliers.HighNormPatches:
    return outliers.high_norm_patches(given.model, given.data, sample=given.sample, seed=given.seed)


def _attention_maps(given: Inputs) -> outliers.AttentionMaps:
    return outliers.attention_maps(given.model, given.short_example(), given.dims(), seed=given.seed)


ANALYSES: dict[str, Analysis[Inputs]] = {
    "outliers": _analysis(lambda s: s.found, _ON_SAMPLE, _norms),
    "massive": _of_sample(outliers.massive_activations),
    "sinks": _of_sample(outliers.attention_sinks, _patterns),
    "super_weights": _of_sample(outliers.super_weights, _unfolded, _neurons),
    "patches": _analysis(_patches, ["sample"], _images),
    "quantization": _analysis(_quantization, (*_ON_DIMS, "goal"), _unfolded, _linear_layers),
    "massive_dims": _analysis(_massive_dims, (*_ON_SAMPLE, "counts"), _norms),
    "weights": _analysis(lambda s: outliers.norm_weights(s.model), (), _norms),
    "damage": _analysis(_damage, _ON_DIMS, _norms),
    "layer_damage": _of_dims(outliers.layer_damage, _norms, most=_FOLLOWED_BY_LAYER),
    "channels": _of_sample(outliers.channel_ranges, _unfolded),
    "frequency": _of_dims_and_counts(outliers.frequency_correlation),
    "predicted_frequency": _of_dims_and_counts(outliers.prediction_frequency, _predictions, _norms),
    "predicted_tags": _of_dims(outliers.prediction_tags, _text, _predictions, _norms, _tagger),
    "attention_maps": _analysis(_attention_maps, _ON_DIMS, _patterns, _norms),
    "attention": _of_dims(outliers.attention_correlation, _patterns),
    "anisotropy": _of_dims(outliers.anisotropy),
    "rare_and_frequent": _of_dims_and_counts(outliers.frequency_geometry),
    "positions": _of_dims(outliers.position_profile),
}
_WITHOUT_DATA = ("outliers", "weights")


def plan(
    only: Iterable[str] | None,
    *,
    has_data: bool,
    has_counts: bool,
    dims: Indices | None,
    sample: int,
    max_tokens: int,
    **goal: Any,
) -> list[str]:
    """The analyses to run, after every check that needs no model."""
    names = runner.choose(ANALYSES, only)
    formats_for(**goal)
    options = {
        "goal": (any(own is not None for own in goal.values()), "A format, a size or a budget"),
        "dims": (dims is not None, "dims= (--dims)"),
        "counts": (has_counts, "counts= (--counts, --corpus)"),
        "sample": (sample != _SAMPLE, "sample= (--sample)"),
        "max_tokens": (max_tokens != _MAX_TOKENS, "max_tokens= (--max-tokens)"),
    }
    for option, (is_given, given_as) in options.items():
        if is_given and not has_data:
            raise InputError(f"{given_as} needs data: without it, only the weights are examined. Give data (--data).")
        if is_given:
            runner.check_used(ANALYSES, names, option, given_as)
    if has_data:
        return names
    if only is None:
        return ["outliers"]
    for name in names:
        if name not in _WITHOUT_DATA:
            raise InputError(f"only={name!r} needs data. Give data (--data), or choose 'outliers' or 'weights'.")
    return names


def analyse_outliers(
    model: Any,
    data: Any = None,
    *,
    dims: Indices | None = None,
    counts: Counts | None = None,
    only: Iterable[str] | None = None,
    formats: Any = None,
    mean_bits: float | None = None,
    budget: float | None = None,
    sample: int = _SAMPLE,
    max_tokens: int = _MAX_TOKENS,
    seed: int = 0,
) -> Report:
    """A model's outliers: which values, written by which weights, feeding which sinks, costing what when rounded.

    A whole report on data opens with a "verdict", which says what to do about them.
    Any of `dims`, `counts`, `sample` and `max_tokens` is refused if it would reach none of the chosen analyses.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Texts, labelled examples, images or audio. Without it, only the weights are examined. With no texts of
            your own, pass `mf.sample_texts()`.
        dims: The dimensions to follow up. By default, the four most damaging outliers, and layer by layer the top two.
        counts: How often each token occurs, from `mf.count_tokens` or `mf.read_counts`. By default, the tokens of all
            of `data` are counted.
        only: Run just these analyses, by their names in the report.
        formats: Those of `quantization_damage`. By default, int8 weights and inputs.
        mean_bits: The size of its recipe.
        budget: In place of a size, the damage that you accept of it.
        sample: Use this many pieces of the data, drawn at random.
        max_tokens: Texts are split into pieces of at most this length.
        seed: Fixes the sample, the masks and the controls.
    """
    has_data, has_counts = data is not None, counts is not None
    goal = {"formats": formats, "mean_bits": mean_bits, "budget": budget}
    names = plan(
        only, has_data=has_data, has_counts=has_counts, dims=dims, sample=sample, max_tokens=max_tokens, **goal
    )
    check_count("seed", seed, 0)
    backend = backend_of(model)
    if backend.modality != "text" and (has_counts or max_tokens != _MAX_TOKENS):
        raise InputError(
            f"counts= and max_tokens= are for text, but this model takes {backend.modality}. Leave them out."
        )
    given_dims = None if dims is None else checked_dims(backend, dims)
    if has_data:
        data = as_data(data, backend.modality)
    if any(own is not None for own in goal.values()):  # So that a goal out of reach costs no other analysis.
        Ladder.of(Study(model), formats_for(**goal), mean_bits, _experts(backend), tied=None)
    given = Inputs(backend, data, given_dims, counts, sample, max_tokens, seed, goal)
    title = f"Outliers in {backend.name}"
    if only is not None or data is None:
        return runner.run(title, {name: ANALYSES[name] for name in names}, given, by_name=True)
    return _whole_report(title, given)


def own_texts(model: Any) -> list[str] | None:
    """Texts for a user who gives no data, if the model reads a language."""
    return sample_texts()[:_OWN_TEXTS] if _reads_language(backend_of(model)) else None


def _reads_language(backend: Backend) -> bool:
    return backend.modality == "text" and len(backend.tokenizer) >= _SMALLEST_LANGUAGE


def _whole_report(title: str, given: Inputs) -> Report:
    backend = given.backend
    _ = given.found  # So that bad data is an error, and not a dozen skipped analyses.
    applies = {
        "patches": backend.modality == "image",
        "predicted_tags": backend.modality != "text" or _reads_language(backend),
    }
    chosen, skipped = {name: analysis for name, analysis in ANALYSES.items() if applies.get(name, True)}, {}
    if backend.n_layers > _DEEP and given.given_dims is None:
        reason = f"With {backend.n_layers} layers it is slow. Ask for it with only= (--only), or choose dims= (--dims)."
        skipped = {name: reason for name in chosen if name in _SLOW}
        chosen = {name: analysis for name, analysis in chosen.items() if name not in _SLOW}
    report, notes = runner.run(title, chosen, given, by_name=False), []
    if isinstance(given.data, list) and set(given.data) <= set(sample_texts()):
        notes.append("The data is a few bundled English paragraphs. Give texts like your own (--data) before you act.")
    verdict = outlier_verdict(report, report.skipped, notes, **model_facts(backend), seed=given.seed)
    return Report({"verdict": verdict, **report}, title=title, skipped=report.skipped | skipped)
