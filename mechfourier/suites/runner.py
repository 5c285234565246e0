"""What the suites share: choosing analyses by name, refusing options that would be ignored, and running."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from mechfourier.core.errors import InputError, MechFourierError, check_choice, warn
from mechfourier.core.memory import OUT_OF_MEMORY, is_out_of_memory
from mechfourier.core.options import steps
from mechfourier.core.result import Result
from mechfourier.report import Report

Inputs = TypeVar("Inputs")

_WATCHER: ContextVar[Callable[[Report], None]] = ContextVar("mechfourier watcher", default=lambda _: None)


@dataclass(frozen=True)
class Analysis(Generic[Inputs]):
    """One entry of a suite.

    Attributes:
        run: From the suite's inputs to the result.
        takes: The names of the suite's inputs that reach it.
        check: Raises if the analysis cannot apply, as far as that is known without running the model.
        finds: Whether a result says something of this model. One that was asked for by name is shown all the same.
    """

    run: Callable[[Inputs], Result]
    takes: Collection[str] = ()
    check: Callable[[Inputs], object] = lambda _: None
    finds: Callable[[Any], object] | None = None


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


@contextmanager
def watched_by(watcher: Callable[[Report], None]) -> Iterator[None]:
    """Inside the block, a suite hands its report so far to `watcher` whenever an analysis ends."""
    token = _WATCHER.set(watcher)
    try:
        yield
    finally:
        _WATCHER.reset(token)


def run(title: str, analyses: Mapping[str, Analysis[Inputs]], inputs: Inputs, *, by_name: bool) -> Report:
    """Run the analyses in turn. One that is refused, or that runs out of memory, is skipped with its reason.

    Of those that were asked for by name, a refusal is an error as long as it costs no finished result, and otherwise a
    warning. Whatever else stops the run, such as Ctrl-C, carries the finished results as its `.report`.
    """
    results: dict[str, Result] = {}
    skipped: dict[str, str] = {}
    no_finding: list[str] = []

    def report() -> Report:
        return Report(results, title=title, skipped=skipped, no_finding=no_finding)

    for name, analysis in analyses.items():
        with _skipping(name, skipped, insist=by_name):
            analysis.check(inputs)
    names = [name for name in analyses if name not in skipped]
    try:
        with steps(len(names)) as announce:
            for name in names:
                announce(name)
                with _skipping(name, skipped, insist=by_name and not results):
                    results[name] = analyses[name].run(inputs)
                    if (finds := analyses[name].finds) and not by_name and not finds(results[name]):
                        no_finding.append(name)
                _WATCHER.get()(report())
    except BaseException as error:
        if results:
            vars(error)["report"] = report()
            error.add_note(f"Finished by then: {', '.join(results)}. They are kept as sys.last_value.report.")
        raise
    for name, reason in skipped.items():
        if by_name or reason == OUT_OF_MEMORY:
            warn(f"The analysis {name} was not run. {reason}")
    return report()


@contextmanager
def _skipping(name: str, skipped: dict[str, str], *, insist: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_refusal = isinstance(error, MechFourierError)
        if insist or not (is_refusal or is_out_of_memory(error)):
            raise
        skipped[name] = str(error) if is_refusal else OUT_OF_MEMORY
