"""Runs the commands behind results.md, and writes their figures and verdicts into its tables: `make results`.

A table's row is known by its first cell. The commands that train take hours, and run only if named.
"""

import argparse
import inspect
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from measuring import cost_rows, fourier_rows, outlier_rows, runs, training_rows

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/results.md"


def row_functions() -> Iterator[Callable]:
    for module in (cost_rows, fourier_rows, outlier_rows, training_rows):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                yield function


def measured_rows(finished: dict[str, runs.Run]) -> Iterator[tuple[str, ...]]:
    """From each function whose runs have all finished."""
    for function in row_functions():
        needed = [name.replace("_", "-") for name in inspect.signature(function).parameters]
        if set(needed) <= set(finished):
            yield from function(*(finished[name] for name in needed))


def with_rows(page: str, rows: Iterable[tuple[str, ...]]) -> str:
    """The page with each row's last cells replaced."""
    lines = page.split("\n")
    for label, *cells in rows:
        places = [place for place, line in enumerate(lines) if line.startswith(f"| {label} |")]
        if len(places) != 1:
            raise SystemExit(f"{PAGE.name} has {len(places)} rows for {label!r}, and needs one.")
        kept = lines[places[0]].strip("| ").split(" | ")[: -len(cells)]
        lines[places[0]] = f"| {' | '.join([*kept, *cells])} |"
    return "\n".join(lines)


def main() -> None:
    version = subprocess.check_output(["git", "rev-parse", "--short", "HEAD:mechfourier"], cwd=ROOT, text=True).strip()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="*", choices=runs.COMMANDS, default=runs.WITHOUT_TRAINING, help="Run only these."
    )
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="Holds data/ and models/.")
    parser.add_argument("--out", type=Path, default=ROOT / "out/results" / version, help="Finished runs are kept here.")
    options = parser.parse_args()
    for name in options.only:
        runs.run(name, options.shared, options.out)
    finished = runs.finished(options.out)
    PAGE.write_text(with_rows(PAGE.read_text(encoding="utf-8"), measured_rows(finished)), encoding="utf-8")


if __name__ == "__main__":
    main()
