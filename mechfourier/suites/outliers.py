"""Every analysis of outlier dimensions that applies to a model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mechfourier import outliers
from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result
from mechfourier.data.counts import Counts, count_tokens
from mechfourier.data.sources import as_data
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.zeroing import checked_dims
from mechfourier.report import Report
from mechfourier.suites import runner
from mechfourier.suites.runner import Analysis

_SAMPLE, _MAX_TOKENS = 32, 64
_FOLLOWED_DIMS, _FOLLOWED_BY_LAYER = 4, 2
_EXAMPLE_LENGTH = 150
_SMALLEST_LANGUAGE = 100
"""A vocabulary smaller than this is an alphabet, say of amino acids, and has no parts of speech."""


@dataclass(frozen=True)
class Study:
    """The suite's inputs, and what several of its analyses share."""

    model: Any
    modality: str
    data: Any
    given_dims: list[int] | None
    given_counts: Counts | None
    sample: int
    max_tokens: int
    seed: int

    def on_sample(self, analysis: Callable[..., Any], *arguments: object, **options: object) -> Any:
        """Run an analysis on the same pieces of the data as every other."""
        sampling = {"sample": self.sample, "seed": self.seed}
        if self.modality == "text":
            sampling["max_tokens"] = self.max_tokens
        return analysis(self.model, self.data, *arguments, **sampling, **options)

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
        if self.modality != "text":
            raise InputError(f"Token frequency needs a model of text, but this one takes {self.modality}.")
        if self.given_counts is not None:
            return self.given_counts
        return count_tokens(self.model, self.texts)

    def short_example(self) -> Any:
        if self.modality != "text":
            return self.data.take([0])
        long_enough = (text for text in self.texts if len(text) > _EXAMPLE_LENGTH)
        return next(long_enough, self.texts[0])[:_EXAMPLE_LENGTH]


_ON_SAMPLE = ("sample", "max_tokens")
_ON_DIMS = (*_ON_SAMPLE, "dims")


def _of_dims(analysis: Callable[..., Result], **options: object) -> Analysis[Study]:
    return Analysis(lambda s: s.on_sample(analysis, s.dims(), **options), _ON_DIMS)


def _of_dims_and_counts(analysis: Callable[..., Result]) -> Analysis[Study]:
    return Analysis(lambda s: s.on_sample(analysis, s.dims(), s.counts), (*_ON_DIMS, "counts"))


ANALYSES: dict[str, Analysis[Study]] = {
    "outliers": Analysis(lambda s: s.found, _ON_SAMPLE),
    "weights": Analysis(lambda s: outliers.norm_weights(s.model)),
    "damage": _of_dims(outliers.dim_damage, methods=("mean", "clamp", "zero"), test_each=False),
    "layer_damage": Analysis(lambda s: s.on_sample(outliers.layer_damage, s.dims(_FOLLOWED_BY_LAYER)), _ON_DIMS),
    "channels": Analysis(lambda s: s.on_sample(outliers.channel_ranges), _ON_SAMPLE),
    "frequency": _of_dims_and_counts(outliers.frequency_correlation),
    "predicted_frequency": _of_dims_and_counts(outliers.prediction_frequency),
    "predicted_tags": _of_dims(outliers.prediction_tags),
    "attention_maps": Analysis(
        lambda s: outliers.attention_maps(s.model, s.short_example(), s.dims(), seed=s.seed), _ON_DIMS
    ),
    "attention": _of_dims(outliers.attention_correlation),
    "anisotropy": _of_dims(outliers.anisotropy),
    "rare_and_frequent": _of_dims_and_counts(outliers.frequency_geometry),
    "positions": _of_dims(outliers.position_profile),
}
_WITHOUT_DATA = ("outliers", "weights")


def plan(
    only: Iterable[str] | None, *, has_data: bool, has_dims: bool, has_counts: bool, sample: int, max_tokens: int
) -> list[str]:
    """The analyses to run, after every check that needs no model."""
    names = runner.choose(ANALYSES, only)
    given = {
        "dims": (has_dims, "dims= (--dims)"),
        "counts": (has_counts, "counts= (--counts, --corpus)"),
        "sample": (sample != _SAMPLE, "sample= (--sample)"),
        "max_tokens": (max_tokens != _MAX_TOKENS, "max_tokens= (--max-tokens)"),
    }
    for option, (is_given, given_as) in given.items():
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
    sample: int = _SAMPLE,
    max_tokens: int = _MAX_TOKENS,
    seed: int = 0,
) -> Report:
    """Whether a model has outlier dimensions, how much they matter, where, and what they track.

    Any of `dims`, `counts`, `sample` and `max_tokens` is refused if it would reach none of the chosen analyses.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Texts, labelled examples, images or audio. Without it, only the weights are examined.
        dims: The dimensions to follow up. By default, the four most damaging outliers, and layer by layer the top two.
        counts: Token counts. By default, those of all of `data`.
        only: Run just these, by their names in the report.
        sample: Use this many pieces of the data, drawn at random.
        max_tokens: Texts are split into pieces of at most this length.
        seed: Fixes the sample, the masks and the controls.
    """
    names = plan(
        only,
        has_data=data is not None,
        has_dims=dims is not None,
        has_counts=counts is not None,
        sample=sample,
        max_tokens=max_tokens,
    )
    check_count("seed", seed, 0)
    backend = backend_of(model)
    if backend.modality != "text" and (counts is not None or max_tokens != _MAX_TOKENS):
        raise InputError(
            f"counts= and max_tokens= are for text, but this model takes {backend.modality}. Leave them out."
        )
    given_dims = None if dims is None else checked_dims(backend, dims)
    if data is not None:
        data = as_data(data, backend.modality)
    study = Study(model, backend.modality, data, given_dims, counts, sample, max_tokens, seed)
    if only is None:
        _ = study.found  # So that bad data is an error, and not a dozen skipped analyses.
        if data is not None and backend.modality == "text" and len(backend.tokenizer) < _SMALLEST_LANGUAGE:
            names.remove("predicted_tags")
    chosen = {name: ANALYSES[name] for name in names}
    return runner.run(f"Outlier dimensions in {backend.name}", chosen, study, by_name=only is not None)
