"""Every Fourier analysis that applies to a model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mechfourier import fourier
from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.core.result import Result
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.answers import COMPETENT, ProblemSet
from mechfourier.fourier.transform import CONVENTIONS
from mechfourier.interventions.patching import patched
from mechfourier.models.backends import backend_of
from mechfourier.models.record import circle_for, settled
from mechfourier.report import Report
from mechfourier.study.shorthand import evaluate
from mechfourier.suites import runner
from mechfourier.suites.planes import PlaneStudy
from mechfourier.suites.runner import Analysis

_EXACT_ONLY = 'This analysis has only the exact convention, so its components are not those of convention="paper".'


@dataclass(frozen=True)
class Study:
    """The suite's inputs, and what several of its analyses share."""

    model: Any
    problems: Problems
    validation: Problems | None
    convention: str
    numbers: Numbers
    seed: int
    by_digit: bool
    by_name: bool
    train: Problems | None = None

    @cached_property
    def lens(self) -> fourier.FourierLens:
        if self.by_digit:
            return fourier.digit_lens(self.model, self.problems)
        return fourier.fourier_lens(self.model, self.problems, numbers=self.numbers, convention=self.convention)

    def solved(self) -> Problems:
        """The problems, for an analysis that makes sense only if the model can do them."""
        self._require_single_tokens()
        self._require_competence()
        return self.problems

    def next_token(self) -> Problems:
        """The same, for an analysis that can read the units digit where the answer is written digit by digit."""
        self._require_competence()
        return self._as_one_token(self.problems)

    def next_token_validation(self) -> Problems | None:
        return None if self.validation is None else self._as_one_token(self.validation)

    @cached_property
    def units(self) -> PlaneStudy:
        """The planes before the units digit, or before the whole answer if that is one token."""
        return self._planes_at(0 if self.by_digit else None)

    @cached_property
    def tens(self) -> PlaneStudy:
        return self._planes_at(1)

    def one_problem(self) -> Problems:
        self._require_single_tokens()
        return self.problems[int(self.lens.problems[0])]

    def other_problems(self) -> Problems:
        if self.validation is None:
            raise InputError("This needs validation problems beside the test problems.")
        return self.validation

    def errors_under(self, band_filter: Callable[..., fourier.Filter], site: str) -> Result:
        problems = self.solved()
        with patched(self.model, band_filter(sites=site, numbers=self.numbers, convention=self.convention)):
            return fourier.error_analysis(self.model, problems, numbers=self.numbers)

    def neurons(self) -> Result:
        """Those that write period 2, or round a circle of residues the strongest frequency."""
        problems, period = self.next_token(), 2.0
        if self.lens.by_frequency:
            period = self.lens.table.loc[self.lens.table["magnitude"].idxmax(), "period"]
        validation = self.next_token_validation()
        return fourier.period_neurons(
            self.model, problems, period, validation=validation, numbers=self.numbers, seed=self.seed
        )

    def _planes_at(self, digit: int | None) -> PlaneStudy:
        self._require_competence()
        return PlaneStudy(self.model, self.train, self.validation, self.problems, digit, self.numbers, self.seed)

    def _as_one_token(self, problems: Problems) -> Problems:
        return problems.at_digit(0) if self.by_digit else problems

    def _require_competence(self) -> None:
        if not self.by_name and self.lens.accuracy < COMPETENT:
            raise InputError(f"The model is right on only {self.lens.accuracy:.1%}, so there is no mechanism to test.")

    def _require_single_tokens(self) -> None:
        if self.by_digit:
            raise InputError("This needs numbers that are single tokens, and this tokenizer writes digit by digit.")


_SCORES = ("problems", "numbers")
_EITHER_CONVENTION = (*_SCORES, "convention")


def _exact_only(run: Callable[[Study], Result], takes: tuple[str, ...] = _SCORES) -> Analysis[Study]:
    """An analysis of components in the exact convention. Beside results in the paper's, it says so."""

    def noted(study: Study) -> Result:
        result = run(study)
        if study.convention == "exact":
            return result
        return replace(result, notes=[*result.notes, _EXACT_ONLY])

    return Analysis(noted, takes)


_PLANES: dict[str, Analysis[Study]] = {
    "planes": Analysis(lambda s: s.units.planes, ("problems",)),
    "plane_effects": Analysis(lambda s: s.units.effects, ("problems",)),
    "period_effects": Analysis(lambda s: s.units.periods(), ("problems",)),
    "plane_writers": Analysis(lambda s: s.units.writers(), ("problems",)),
    "lens_agreement": Analysis(lambda s: s.units.agreement(), ("problems",)),
    "tens_planes": Analysis(lambda s: s.tens.planes, ("problems",)),
    "tens_plane_effects": Analysis(lambda s: s.tens.effects, ("problems",)),
    "tens_period_effects": Analysis(lambda s: s.tens.periods(), ("problems",)),
    "tens_plane_writers": Analysis(lambda s: s.tens.writers(), ("problems",)),
}
"""These take the place of the filters where numbers are written digit by digit. Elsewhere they are run by name."""

ANALYSES: dict[str, Analysis[Study]] = {
    "tokenizer": Analysis(lambda s: fourier.audit_tokenizer(s.model)),
    "score": Analysis(lambda s: evaluate(s.model, s.problems, numbers=s.numbers), _SCORES),
    **_PLANES,
    "lens": Analysis(lambda s: s.lens, _EITHER_CONVENTION),
    "accuracy_by_layer": Analysis(lambda s: s.lens.by_layer, _EITHER_CONVENTION),
    "number_logits": Analysis(
        lambda s: fourier.number_logits(s.model, s.one_problem(), numbers=s.numbers, convention=s.convention),
        _EITHER_CONVENTION,
    ),
    "reconstruction": Analysis(
        lambda s: fourier.reconstruct(s.model, s.one_problem(), numbers=s.numbers, convention=s.convention),
        _EITHER_CONVENTION,
    ),
    "attribution": _exact_only(lambda s: fourier.attribute(s.model, s.next_token(), numbers=s.numbers)),
    "ablation": Analysis(
        lambda s: fourier.ablate(s.model, s.solved(), numbers=s.numbers, convention=s.convention, seed=s.seed),
        _EITHER_CONVENTION,
    ),
    "errors": Analysis(lambda s: fourier.error_analysis(s.model, s.problems, numbers=s.numbers), _SCORES),
    "errors_without_low_mlp": Analysis(lambda s: s.errors_under(fourier.high_pass, "mlp"), _EITHER_CONVENTION),
    "errors_without_high_attn": Analysis(lambda s: s.errors_under(fourier.low_pass, "attn"), _EITHER_CONVENTION),
    "single_pass": _exact_only(
        lambda s: fourier.single_pass_analysis(s.model, s.solved(), keep_mean=s.validation, numbers=s.numbers)
    ),
    "causal_map": _exact_only(
        lambda s: fourier.causal_map(s.model, s.solved(), validation=s.validation, numbers=s.numbers, seed=s.seed)
    ),
    "minimal_periods": _exact_only(
        lambda s: fourier.minimal_periods(s.model, s.other_problems(), s.solved(), numbers=s.numbers, seed=s.seed)
    ),
    "steering": _exact_only(
        lambda s: fourier.steering_test(s.model, s.solved(), validation=s.validation, numbers=s.numbers, seed=s.seed)
    ),
    "heads": _exact_only(lambda s: fourier.head_lens(s.model, s.next_token(), numbers=s.numbers)),
    "neurons": _exact_only(Study.neurons),
    "embeddings": _exact_only(lambda s: fourier.embedding_spectrum(s.model, numbers=s.numbers), ("numbers",)),
    "clusters": Analysis(lambda s: fourier.embedding_clusters(s.model, numbers=s.numbers, seed=s.seed), ("numbers",)),
    "operand_spectrum": _exact_only(lambda s: fourier.operand_spectrum(s.model), ()),
    "helix": Analysis(lambda s: fourier.fit_helix(s.model, seed=s.seed)),
    "probes": Analysis(lambda s: fourier.probe_residues(s.model, seed=s.seed)),
}
_OF_TEXT = ("tokenizer", "clusters", "operand_spectrum", "helix", "probes")


def plan(only: Iterable[str] | None, *, convention: str, numbers: Numbers) -> list[str]:
    """The analyses to run, after every check that needs no model."""
    names = runner.choose(ANALYSES, only)
    check_choice("convention", convention, CONVENTIONS)
    if convention != "exact":
        runner.check_used(ANALYSES, names, "convention", f"convention={convention!r} (--convention)")
    if numbers is not None:
        runner.check_used(ANALYSES, names, "numbers", "numbers= (--numbers)")
    return names


def check_tokenizer(model: Any, *, convention: str, numbers: Numbers) -> None:
    """Refuse options that this model's tokenizer does not allow."""
    if settled(backend_of(model), numbers).by_digit and convention != "exact":
        raise InputError(
            f"convention={convention!r} needs numbers that are single tokens, and this tokenizer writes digit by "
            "digit. Leave it out."
        )


def analyse_fourier(
    model: Any,
    problems: Problems,
    *,
    validation: Problems | None = None,
    train: Problems | None = None,
    only: Iterable[str] | None = None,
    convention: str = "exact",
    numbers: Numbers = None,
    seed: int = 0,
) -> Report:
    """The Fourier analyses that apply to this model, and why the others do not.

    Where numbers are single tokens they are the lens and the filters. Where numbers are written digit by digit, fitted
    planes take the filters' place. `mf.fourier.find_prompt` finds problems that an untuned model can do.

    A `convention` or `numbers` that would reach none of the chosen analyses is refused.

    Args:
        model: A TransformerLens model.
        problems: What to read and score. A few hundred are enough.
        validation: Other problems, for choosing the periods and the neurons to test, and for the modules' means.
        train: Other problems again, of which up to 700 fit the planes. Without them, `validation` does.
        only: Run just these analyses, by their names in the report.
        convention: "exact" or "paper", for the lens, the ablation, the errors under a filter and the analyses of one
            prompt. The others have only the exact convention: they keep to it from start to end, and say so in a note.
        numbers: The answers' number space, as a count, a range or a list of tokens. By default it is the tokenizer's
            longest run of numbers from 0.
        seed: Fixes the controls.
    """
    names = plan(only, convention=convention, numbers=numbers)
    check_count("seed", seed, 0)
    backend = backend_of(model)
    check_tokenizer(model, convention=convention, numbers=numbers)
    numbers = circle_for(backend, problems, numbers)
    by_digit = settled(backend, numbers).by_digit
    if backend.head == "causal":
        ProblemSet(backend, problems, numbers)  # So that bad problems are an error, and not twenty skipped analyses.
    study = Study(
        model, problems, validation, convention, numbers, seed, by_digit, by_name=only is not None, train=train
    )
    if only is None and not by_digit:
        names = [name for name in names if name not in _PLANES]
    if only is None and not backend.has_tokenizer:
        names = [name for name in names if name not in _OF_TEXT]
    chosen = {name: ANALYSES[name] for name in names}
    return runner.run(f"Fourier features in {backend.name}", chosen, study, by_name=study.by_name)
