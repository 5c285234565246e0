"""How runs are carried out. None of these options changes a result beyond rounding."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from tqdm.auto import tqdm

from mechfourier.core.errors import check_count


@dataclass(frozen=True)
class Options:
    fast: bool = True
    batch_size: int | None = None
    batch_tokens: int | None = None
    progress: bool = True
    distribute: bool = True


_CURRENT = ContextVar("mechfourier options", default=Options())  # noqa: B039 (it is frozen)


def current_options() -> Options:
    return _CURRENT.get()


@contextmanager
def options(
    *,
    fast: bool | None = None,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    progress: bool | None = None,
    distribute: bool | None = None,
) -> Iterator[None]:
    """Change how every analysis inside the `with` block runs.

    Args:
        fast: False turns every shortcut off: inputs run whole, padded and in their own order.
        batch_size: The most inputs in a batch. By default only the token budget limits it.
        batch_tokens: About the most tokens in a batch: by default 1,024 on a CPU and 8,192 elsewhere.
        progress: False hides the progress bars.
        distribute: False makes each process of an `accelerate launch` work through all the data alone.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    for name in given.keys() & {"batch_size", "batch_tokens"}:
        check_count(name, given[name])
    token = _CURRENT.set(replace(current_options(), **given))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def progress(items: Iterable[Any] | None, description: str, *, delay: float = 1, **settings: Any) -> tqdm:
    """A progress bar that appears only once the work has taken `delay` seconds."""
    return tqdm(items, desc=description, delay=delay, leave=False, disable=not current_options().progress, **settings)


@contextmanager
def steps(total: int) -> Iterator[Callable[[str], None]]:
    """Yield a function to call as each step starts. It shows the step, and the time left at the pace so far."""
    layout, numbers = "{desc} [{elapsed} so far, about {remaining} left]", count(1)
    with progress(None, "Starting", delay=0, total=total, smoothing=0, bar_format=layout) as bar:

        def announce(step: str) -> None:
            number = next(numbers)
            bar.n = number - 1
            bar.set_description_str(f"Step {number} of {total}: {step}")

        yield announce
