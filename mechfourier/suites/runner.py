"""What the suites share: choosing analyses by name, refusing options that would be ignored, and running."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from mechfourier.core.errors import InputError, MechFourierError, check_choice
from mechfourier.core.options import progress
from mechfourier.core.result import Result
from mechfourier.report import Report

Study = TypeVar("Study")


@dataclass(frozen=True)
class Analysis(Generic[Study]):
    """One entry of a suite.

    Attributes:
        run: From the suite's inputs to the result.
        takes: The names of the suite's inputs that reach it.
    """

    run: Callable[[Study], Result]
    takes: Collection[str] = ()


def choose(analyses: Mapping[str, Analysis], only: Iterable[str] | None) -> list[str]:
    """The names that `only` asks for, each once. It needs no model."""
    if only is None:
        return list(analyses)
    names = [only] if isinstance(only, str) else list(only)
    if not names:
        raise InputError(f"only= is empty. Leave it out, or choose from {', '.join(map(repr, analyses))}.")
    for name in names:
        check_choice("only", name, analyses)
    return list(dict.fromkeys(names))


def check_used(analyses: Mapping[str, Analysis], names: list[str], option: str, given_as: str) -> None:
    """Refuse an option that reaches none of the chosen analyses. `given_as` is how the user wrote it."""
    users = [name for name, analysis in analyses.items() if option in analysis.takes]
    if not set(users) & set(names):
        raise InputError(
            f"{given_as} would have no effect on {', '.join(names)}. "
            f"Leave it out, or also run one of {', '.join(users)}."
        )


def run(title: str, analyses: Mapping[str, Analysis[Study]], study: Study, *, by_name: bool) -> Report:
    """An analysis that cannot apply is skipped with its reason, unless it was asked for by name."""
    results, skipped = {}, {}
    for name in progress(list(analyses), "Analyses"):
        try:
            results[name] = analyses[name].run(study)
        except MechFourierError as error:
            if by_name:
                raise
            skipped[name] = str(error)
    return Report(results, title=title, skipped=skipped)
