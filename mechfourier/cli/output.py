"""How results leave the program: each is printed and saved as it ends, so that no later failure costs it."""

import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mechfourier.cli.terminal import new_console, print_result
from mechfourier.core.errors import InputError
from mechfourier.core.files import atomic, atomic_files, write_json
from mechfourier.core.memory import OUT_OF_MEMORY
from mechfourier.core.reading import flat
from mechfourier.core.result import Result, plain
from mechfourier.report.page import Report, Section, left_out, page, section, shown
from mechfourier.suites.runner import watched_by

_INDEX = "summary.json"
_SUFFIXES = (".safetensors", ".csv")


class Output:
    """A command's results so far. At every moment its folder holds one run, and never parts of two.

    Args:
        out: A folder, or an HTML file for the page alone.
        as_json: Print one JSON object at the end, in place of each result's table.
        is_silent: Neither print nor write, as in all but the first process of a launch.
    """

    def __init__(self, out: Path, as_json: bool, is_silent: bool) -> None:
        self.report = Report({})
        self._out, self._as_json, self._is_silent = out, as_json, is_silent
        self._page = out if out.suffix.lower() == ".html" else out / "report.html"
        self._console, self._explained = new_console(), set[str]()
        self._sections: dict[str, Section] = {}
        self._entries: dict[str, dict[str, Any]] = {}

    def add(self, report: Report) -> None:
        """Take in more results. Those that it has already move to their place in `report`, which gives the title."""
        new = {name: result for name, result in report.items() if self.report.get(name) is not result}
        others = {name: result for name, result in self.report.items() if name not in report}
        is_first = not self.report
        skipped, no_finding = self.report.skipped | report.skipped, self.report.no_finding | report.no_finding
        self.report = Report({**others, **report}, title=report.title, skipped=skipped, no_finding=no_finding)
        if self._is_silent or not self.report:
            return
        self._entries |= {name: _entry(result) for name, result in new.items()}
        self._sections = {name: drawn for name, drawn in self._sections.items() if name not in new}
        try:
            for result in () if self._as_json else [new[name] for name in shown(report) if name in new]:
                print_result(self._console, result, self._explained)
        finally:  # The terminal may have gone.
            if self._page == self._out:
                self._write_page(self._page)
            else:
                self._write_folder(new, _files_of_run(self._out) if is_first else [])

    def add_each(self, title: str, results: Iterable[tuple[str, Result]]) -> None:
        for name, result in results:
            self.add(Report({name: result}, title=title))

    def close(self) -> None:
        if self._is_silent:
            return
        if self._as_json:
            print(json.dumps(self._content()))
            return
        if rest := left_out(self.report):
            self._console.print()
        for names, why in rest.items():
            self._console.print(f"{names}: {why}", style="dim", soft_wrap=True)
        if self._sections:
            self._console.print(f"\nThe report is {self._page}", soft_wrap=True)

    def _write_folder(self, new: dict[str, Result], outdated: list[str]) -> None:
        """An earlier run gives way only to a whole new one. Otherwise the numbers do not wait for the page."""
        with atomic_files(self._out, outdated) as scratch:
            for name, result in new.items():
                result.save(scratch / f"{name}.safetensors")
                result.to_csv(scratch / f"{name}.csv")
            write_json(scratch / _INDEX, self._content())
            if outdated:
                self._write_page(scratch / self._page.name)
        if not outdated:
            self._write_page(self._page)

    def _write_page(self, path: Path) -> None:
        sections = {name: self._sections.get(name) or section(own) for name, own in shown(self.report).items()}
        with atomic(path) as scratch:
            scratch.write_text(page(self.report, sections), encoding="utf-8")
        self._sections = sections

    def _content(self) -> dict[str, Any]:
        results = {name: self._entries[name] for name in self.report if name in self._entries}
        return {"report": str(self._page), "results": results, "skipped": self.report.skipped}


@contextmanager
def opened(out: Path, as_json: bool, *, is_silent: bool, by_name: bool) -> Iterator[Output]:
    """The command fails, once all else is done, if an analysis lacked memory, or was refused though asked `by_name`."""
    output = Output(out, as_json, is_silent)
    try:
        with _other_warnings_last(output), watched_by(output.add):
            yield output
    except BaseException:
        if output.report:
            output.close()
            print(f"Stopped after {', '.join(output.report)}.", file=sys.stderr)
        raise
    output.close()
    for name, why in output.report.skipped.items():
        if by_name or why == OUT_OF_MEMORY:
            raise InputError(f"The analysis {name} was not run. {why}")


@contextmanager
def _other_warnings_last(output: Output) -> Iterator[None]:
    """Most warnings are printed as a result's notes. Each of the others is shown once, at the end."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    finally:
        notes = {note for result in output.report.values() for note in result.notes}
        for text, each in {str(each.message): each for each in caught}.items():
            if text not in notes:
                warnings.showwarning(each.message, each.category, each.filename, each.lineno)


def _entry(result: Result) -> dict[str, Any]:
    table = flat(result.overview()).to_dict("records")
    entry = {"summary": result.summary(), "notes": result.notes, "table": table, "provenance": result.provenance}
    return plain(entry, finite=True)


def _files_of_run(folder: Path) -> list[str]:
    """What an earlier command wrote here, and nothing else."""
    try:
        names = set(json.loads((folder / _INDEX).read_text(encoding="utf-8"))["results"])
    except (OSError, ValueError, KeyError, TypeError):
        names = set()
    ours = {_INDEX, "report.html", *(f"{name}{suffix}" for name in names for suffix in _SUFFIXES)}
    return [path.name for path in folder.glob("*") if path.name in ours]
