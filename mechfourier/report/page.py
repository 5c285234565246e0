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
    """

    def __init__(
        self,
        results: Mapping[str, Result] | Iterable[Result],
        *,
        title: str = "mechfourier report",
        skipped: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(results, Result):
            results = [results]
        if not isinstance(results, Mapping):
            results = {str(number): result for number, result in enumerate(results, 1)}
        self._results = dict(results)
        self.title = title
        self.skipped = dict(skipped or {})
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

        display(*self.values(), HTML(view.fragment("skipped", self.skipped)))

    def html(self) -> str:
        """The page, with plotly inside it."""
        return page(self.title, {name: section(result) for name, result in self.items()}, self.skipped)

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


def page(title: str, sections: Mapping[str, Section], skipped: Mapping[str, str]) -> str:
    titles = {name: each.result.title for name, each in sections.items()}
    uses = Counter(titles.values())
    headings = [f"{heading} ({name})" if uses[heading] > 1 else heading for name, heading in titles.items()]
    template = view.templates().get_template("report/page.html")
    return template.render(
        title=title, headings=headings, sections=sections.values(), skipped=skipped, plotly=get_plotlyjs()
    )


def _figure_html(figure: Figure) -> str:
    if not isinstance(figure, Figure):
        raise InputError(f"A report draws plotly figures, but a result gave {type(figure)}. Change its figure().")
    height = figure.layout.height or _FIGURE_HEIGHT
    config = {"displaylogo": False, "responsive": False}  # The page resizes its figures itself.
    return figure.to_html(full_html=False, include_plotlyjs=False, default_height=height, config=config)
