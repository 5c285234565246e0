"""Every Fourier analysis that applies to a model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from mechfourier import fourier
from mechfourier.core.errors import InputError, check_choice
from mechfourier.core.result import Result
from mechfourier.core.stats import LEVEL
from mechfourier.core.verdicts import FOUND
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.data.tasks import Task
from mechfourier.engine.answers import COMPETENT
from mechfourier.fourier.transform import CONVENTIONS
from mechfourier.interventions.patching import patched
from mechfourier.models.record import circle_for
from mechfourier.report import Report
from mechfourier.study import Study
from mechfourier.study.shorthand import evaluate
from mechfourier.suites import runner
from mechfourier.suites.planes import PlaneStudy
from mechfourier.suites.runner import Analysis

_EXACT_ONLY = 'This analysis has only the exact convention, so its components are not those of convention="paper".'


@dataclass(frozen=True)
class Inputs:
    """The suite's inputs, and what several of its analyses share."""

    model: Any
    problems: Problems
    validation: Problems | None
    train: Problems | None
    convention: str
    numbers: Numbers
    seed: int
    by_digit: bool
    by_name: bool

    @cached_property
    def circuit(self) -> fourier.AdditionCircuit:
        assert self.validation is not None
        task = Task(self.train or self.validation, self.validation, self.problems)
        return fourier.trace_addition(self.model, task, numbers=self.numbers, seed=self.seed)

    def accounts(self, *tokens: str) -> Result:
        if not (there := self.circuit.accounts.keys() & tokens):
            raise InputError("No circuit with named neurons was found there.")
        return self.circuit.accounts[there.pop()]

    @cached_property
    def lens(self) -> fourier.FourierLens:
        return fourier.fourier_lens(
            self.model, self._next_token(self.problems), numbers=self.numbers, convention=self.convention
        )

    @cached_property
    def units(self) -> PlaneStudy:
        """The planes before the units digit, or before the whole answer if that is one token."""
        return self._planes_at(0 if self.by_digit else None)

    @cached_property
    def tens(self) -> PlaneStudy:
        return self._planes_at(1)

    @property
    def solved(self) -> Problems:
        """The problems, for an analysis that makes sense only if the model can do them: of digits, the last."""
        if not self.by_name and self.lens.accuracy < COMPETENT:
            raise InputError(f"The model is right on only {self.lens.accuracy:.1%}, so there is no mechanism to test.")
        return self._next_token(self.problems)

    @property
    def one_problem(self) -> Problems:
        _ = self.solved
        return self.problems[int(self.lens.problems[0])]

    @property
    def keep_mean(self) -> Problems | None:
        return self.validation

    def errors_under(self, band_filter: Callable[..., fourier.Filter], site: str) -> Result:
        problems = self.solved
        with patched(self.model, band_filter(sites=site, numbers=self.numbers, convention=self.convention)):
            return fourier.error_analysis(self.model, problems, numbers=self.numbers)

    def neurons(self) -> Result:
        """Those that write period 2, or round a circle of residues the strongest frequency."""
        problems, period = self.solved, 2.0
        if self.lens.by_frequency:
            period = self.lens.table.loc[self.lens.table["magnitude"].idxmax(), "period"]
        validation = None if self.validation is None else self._next_token(self.validation)
        return fourier.period_neurons(
            self.model, problems, period, validation=validation, numbers=self.numbers, seed=self.seed
        )

    def check(self, name: str) -> None:
        """Refuse an analysis that is known not to apply without running the model."""
        parts = Study(self.model).parts
        if "problems" in ANALYSES[name].takes:
            parts.require_head("Answering problems", "causal")
        if name in _OF_TEXT and not parts.has_tokenizer:
            raise InputError(f"This reads numbers as text, and {parts.name} has no tokenizer.")
        if name in _OF_MANY_TOKENS and self.by_digit and not self.by_name:
            raise InputError("Of numbers in digits, this mostly reads the ten digit tokens. It is run only by name.")
        if name in _OF_WHOLE_NUMBERS and self.by_digit:
            raise InputError("This needs numbers that are single tokens, and this tokenizer writes digit by digit.")
        if name in _WITH_VALIDATION and self.validation is None:
            raise InputError("This needs validation problems beside the test problems.")
        if name in _PLANES and not self.train and not self.validation:
            raise InputError("This needs training problems to fit the planes on, beside the test problems.")

    def _planes_at(self, digit: int | None) -> PlaneStudy:
        _ = self.solved
        splits = self.train, self.validation, self.problems
        return PlaneStudy(self.model, *splits, digit, self.numbers, self.seed, self.by_name)

    def _next_token(self, problems: Problems) -> Problems:
        return problems.at_digit(0) if self.by_digit else problems


_SCORES = ("problems", "numbers")
_EITHER_CONVENTION = (*_SCORES, "convention")


def _call(function: Callable[..., Result], data: Sequence[str], *options: str) -> Analysis[Inputs]:
    """The analysis that calls a function with the model, and with the inputs of these names."""

    def run(inputs: Inputs) -> Result:
        named = {name: getattr(inputs, name) for name in options}
        return function(inputs.model, *(getattr(inputs, name) for name in data), **named)

    return Analysis(run, ("problems", *options) if data else options)


def _exact_only(analysis: Analysis[Inputs]) -> Analysis[Inputs]:
    """An analysis of components in the exact convention. Beside results in the paper's, it says so."""

    def noted(inputs: Inputs) -> Result:
        result = analysis.run(inputs)
        return result if inputs.convention == "exact" else replace(result, notes=[*result.notes, _EXACT_ONLY])

    return replace(analysis, run=noted)


_PLANES: dict[str, Analysis[Inputs]] = {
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


ANALYSES: dict[str, Analysis[Inputs]] = {
    "circuit": Analysis(lambda s: s.circuit, _SCORES),
    "accounts": Analysis(lambda s: s.accounts("units digit", "answer"), _SCORES),
    "tens_accounts": Analysis(lambda s: s.accounts("tens digit"), _SCORES),
    "tokenizer": _call(fourier.audit_tokenizer, []),
    "score": _call(evaluate, ["problems"], "numbers", "seed"),
    **_PLANES,
    "lens": Analysis(lambda s: s.lens, _EITHER_CONVENTION),
    "accuracy_by_layer": Analysis(lambda s: s.lens.by_layer, _EITHER_CONVENTION),
    "number_logits": _call(fourier.number_logits, ["one_problem"], "numbers", "convention"),
    "reconstruction": _call(fourier.reconstruct, ["one_problem"], "numbers", "convention"),
    "attribution": _exact_only(_call(fourier.attribute, ["solved"], "numbers")),
    "ablation": _call(fourier.ablate, ["solved"], "numbers", "convention", "seed"),
    "errors": _call(fourier.error_analysis, ["problems"], "numbers"),
    "errors_without_low_mlp": Analysis(lambda s: s.errors_under(fourier.high_pass, "mlp"), _EITHER_CONVENTION),
    "errors_without_high_attn": Analysis(lambda s: s.errors_under(fourier.low_pass, "attn"), _EITHER_CONVENTION),
    "single_pass": _exact_only(_call(fourier.single_pass_analysis, ["solved"], "keep_mean", "numbers", "seed")),
    "causal_map": _exact_only(_call(fourier.causal_map, ["solved"], "validation", "numbers", "seed")),
    "minimal_periods": _exact_only(_call(fourier.minimal_periods, ["validation", "solved"], "numbers", "seed")),
    "steering": _exact_only(_call(fourier.steering_test, ["solved"], "validation", "numbers", "seed")),
    "heads": _exact_only(_call(fourier.head_lens, ["solved"], "numbers")),
    "neurons": _exact_only(Analysis(Inputs.neurons, _SCORES)),
    "embeddings": _exact_only(_call(fourier.embedding_spectrum, [], "numbers")),
    "clusters": _call(fourier.embedding_clusters, [], "numbers", "seed"),
    "operand_spectrum": _exact_only(_call(fourier.operand_spectrum, [])),
    "helix": _call(fourier.fit_helix, [], "seed"),
    "probes": _call(fourier.probe_residues, [], "seed"),
}
_OF_TEXT = ("tokenizer", "clusters", "operand_spectrum", "helix", "probes")
_OF_WHOLE_NUMBERS = (
    *("number_logits", "reconstruction", "ablation", "errors_without_low_mlp", "errors_without_high_attn"),
    *("single_pass", "causal_map", "minimal_periods", "steering"),
)
_OF_MANY_TOKENS = ("embeddings", "clusters", "helix", "probes")
_OF_THE_CIRCUIT = ("circuit", "accounts", "tens_accounts")
_WITH_VALIDATION = (*_OF_THE_CIRCUIT, "minimal_periods", "plane_writers", "tens_plane_writers")
_FINDS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("planes", "tens_planes", "probes"), lambda found: found.table["readable"].any()),
    **dict.fromkeys(("lens", "heads", "embeddings", "operand_spectrum"), lambda found: len(found.peaks())),
    "lens_agreement": lambda found: (found.table["p_value"] <= LEVEL).any(),
    "errors": lambda found: found.errors["error"].abs().max() > 0,
    "clusters": lambda found: found.agreement["adjusted_mutual_information"].max() > 0.1,
    "accuracy_by_layer": lambda found: found.table["within_10"].max() >= COMPETENT,
    "helix": lambda found: found.verdict == FOUND,
}
"""Whether a result has a finding, for the analyses that may have none."""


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
    if Study(model, numbers=numbers).numbers.by_digit and convention != "exact":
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

    On sums, the first is the circuit that adds. Where numbers are single tokens, the lens and the filters follow. Where
    they are written digit by digit, fitted planes take the filters' place. `mf.fourier.find_prompt` finds problems that
    an untuned model can do. A result without a finding is kept, and shown in one line.

    A `convention` or `numbers` that would reach none of the chosen analyses is refused.

    Args:
        model: A TransformerLens model.
        problems: What to read and score. A few hundred are enough.
        validation: Other problems, for choosing the circuit, periods and neurons to test, and for the modules' means.
        train: Other problems again, of which up to 700 fit the planes. Without them, `validation` does.
        only: Run just these analyses, by their names in the report.
        convention: "exact" or "paper", for the lens, the ablation, the errors under a filter and the analyses of one
            prompt. The others have only the exact convention: they keep to it from start to end, and say so in a note.
        numbers: The answers' number space, as a count, a range or a list of tokens. By default it is the tokenizer's
            longest run of numbers from 0.
        seed: Fixes the controls.
    """
    names = plan(only, convention=convention, numbers=numbers)
    study = Study(model, problems, numbers, seed=seed)
    check_tokenizer(model, convention=convention, numbers=numbers)
    if study.parts.head == "causal":
        len(study)  # So that bad problems are an error, and not twenty skipped analyses.
    by_digit, by_name = study.numbers.by_digit, only is not None
    numbers = circle_for(study.parts, problems, numbers)
    inputs = Inputs(model, problems, validation, train, convention, numbers, seed, by_digit, by_name)
    if not by_name and not by_digit:
        names = [name for name in names if name not in (*_PLANES, "tens_accounts")]
    if not by_name and not study.parts.has_tokenizer:
        names = [name for name in names if name not in _OF_TEXT + _OF_THE_CIRCUIT]
    chosen = {
        name: replace(ANALYSES[name], check=partial(Inputs.check, name=name), finds=_FINDS.get(name)) for name in names
    }
    with study.reusing():
        return runner.run(f"Fourier features in {study.parts.name}", chosen, inputs, by_name=by_name)
