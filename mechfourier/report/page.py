"""Results in, one HTML page out."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from mechfourier.core import view
from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike, atomic, check_free
from mechfourier.core.reading import ReadableTable
from mechfourier.core.result import Result, plain, readable_overview

_FIGURE_HEIGHT = 450


class Report(Mapping[str, Any]):
    """Results by name, which show themselves in Jupyter and make one page that opens offline.

    Args:
        results: A mapping from names to results, or just the results.
        title: The page's heading.
        skipped: Why each analysis that is missing was not run.
        no_finding: The names of results that found nothing. They are shown in one line each.
    """

    def __init__(
        self,
        results: Mapping[str, Result] | Iterable[Result],
        *,
        title: str = "mechfourier report",
        skipped: Mapping[str, str] | None = None,
        no_finding: Iterable[str] = (),
    ) -> None:
        if isinstance(results, Result):
            results = [results]
        if not isinstance(results, Mapping):
            results = {str(number): result for number, result in enumerate(results, 1)}
        self._results = dict(results)
        self.title = title
        self.skipped = dict(skipped or {})
        self.no_finding = frozenset(no_finding)
        for result in self._results.values():
            if not isinstance(result, Result):
                raise InputError(f"A report holds mechfourier's results, not {type(result).__name__}.")

    def __getitem__(self, name: str) -> Any:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        lines = [f"{name}: {result.summary()}" for name, result in self.items()]
        return "\n".join([self.title, *lines, *(f"{name}, not run: {why}" for name, why in self.skipped.items())])

    def _ipython_display_(self) -> None:
        from IPython.display import HTML, display

        display(*shown(self).values(), HTML(view.fragment("skipped", left_out(self))))

    def html(self) -> str:
        """The page, with plotly inside it."""
        return page(self, {name: section(result) for name, result in shown(self).items()})

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the report as one HTML page.

        Args:
            path: The HTML file to write.
            force: Replace the file if it exists. Otherwise an existing file is an error.
        """
        target = check_free(path, force=force)
        with atomic(target) as scratch:
            scratch.write_text(self.html(), encoding="utf-8")
        return target


@dataclass(frozen=True)
class Section:
    """A result with its figures drawn, which is the slow part of a page."""

    result: Result
    figures: list[str]
    table: ReadableTable
    provenance: str


def section(result: Result) -> Section:
    return Section(
        result=result,
        figures=[_figure_html(figure) for figure in result.figures()],
        table=readable_overview(result),
        provenance=json.dumps(plain(result.provenance), indent=1, ensure_ascii=False),
    )


def shown(report: Report) -> dict[str, Result]:
    return {name: result for name, result in report.items() if name not in report.no_finding}


def left_out(report: Report) -> dict[str, str]:
    """Why some analyses get no section. Those with the same reason share a line."""
    names = {why: [name for name, own in report.skipped.items() if own == why] for why in report.skipped.values()}
    nothing = {f"Nothing found, {name}": own.summary() for name, own in report.items() if name in report.no_finding}
    return nothing | {f"Not run, {', '.join(own)}": why for why, own in names.items()}


def page(report: Report, sections: Mapping[str, Section]) -> str:
    """A result that `opens` a page stands above the contents, with its figure first."""
    rest = {name: each for name, each in sections.items() if not getattr(each.result, "opens", False)}
    uses = Counter(report[name].title for name in rest)
    headings = [each.result.title + f" ({name})" * (uses[each.result.title] > 1) for name, each in rest.items()]
    parts = {"opening": [each for name, each in sections.items() if name not in rest], "sections": rest.values()}
    template = view.templates().get_template("report/page.html")
    return template.render(
        title=report.title, **parts, headings=headings, skipped=left_out(report), plotly=get_plotlyjs()
    )


def _figure_html(figure: Figure) -> str:
    if not isinstance(figure, Figure):
        raise InputError(f"A report draws plotly figures, but a result gave {type(figure)}. Change its figure().")
    height = figure.layout.height or _FIGURE_HEIGHT
    config = {"displaylogo": False, "responsive": False}  # The page resizes its figures itself.
    return figure.to_html(full_html=False, include_plotlyjs=False, default_height=height, config=config)
