"""Results in, one HTML page out."""

import json
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from mechfourier.core.errors import InputError
from mechfourier.core.files import PathLike, atomic, check_free
from mechfourier.core.result import Result

_STYLE = """
body { font: 15px/1.5 Helvetica, Arial, sans-serif; color: #222; max-width: 1040px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 2.2em; border-top: 1px solid #ddd; padding-top: 1em }
a { color: #0072B2 } nav a { margin-right: 1.2em; white-space: nowrap }
.note { background: #FFF4E0; border-left: 4px solid #E69F00; padding: .5em .8em }
.table { overflow-x: auto } table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .2em .7em; text-align: right; border-bottom: 1px solid #eee; white-space: nowrap }
details { color: #555; font-size: 13px; margin-top: .6em } pre { white-space: pre-wrap }
"""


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
        listed = [results] if isinstance(results, Result) else results
        self._results = (
            dict(listed) if isinstance(listed, Mapping) else {str(n): item for n, item in enumerate(listed, 1)}
        )
        self.title, self.skipped = title, dict(skipped or {})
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

        display(*self.values(), HTML(self._skipped_html()))

    def _skipped_html(self) -> str:
        items = "".join(f"<li><b>{escape(name)}:</b> {escape(why)}</li>" for name, why in self.skipped.items())
        return f"<h2>Not run</h2><ul>{items}</ul>" if items else ""

    def html(self) -> str:
        """The page, with plotly inside it."""
        links = " ".join(f'<a href="#s{n}">{escape(result.title)}</a>' for n, result in enumerate(self.values()))
        sections = "".join(_section(n, result) for n, result in enumerate(self.values()))
        return (
            f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{escape(self.title)}</title>'
            '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
            f"<style>{_STYLE}</style><script>{get_plotlyjs()}</script></head>"
            f"<body><h1>{escape(self.title)}</h1><nav>{links}</nav>{sections}{self._skipped_html()}</body></html>"
        )

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the page."""
        target = check_free(path, force=force)
        with atomic(target) as scratch:
            scratch.write_text(self.html(), encoding="utf-8")
        return target


def _section(number: int, result: Result) -> str:
    figures = "".join(
        figure.to_html(
            full_html=False, include_plotlyjs=False, default_height=figure.layout.height, config={"displaylogo": False}
        )
        for figure in result.figures()
    )
    made = escape(json.dumps(result.provenance, indent=1, ensure_ascii=False))
    return (
        f'<section><h2 id="s{number}">{escape(result.title)}</h2>'
        f"{result._summary_html()}{figures}{result._table_html()}"
        f"<details><summary>What produced this</summary><pre>{made}</pre></details></section>"
    )
