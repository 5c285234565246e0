"""How a tokenizer spells numbers, and so which analyses it allows."""

from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import check_count
from mechfourier.core.result import Result, provenance
from mechfourier.data import continuations, find_spelling
from mechfourier.plots import charts
from mechfourier.study import tokenizer_of

_MOST_NUMBERS = 100_000
_FEWEST_FOR_THE_LENS = 20


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TokenizerAudit(Result):
    """Each `number` in each `spelling`: how many `tokens` it takes, and those `pieces`.

    Attributes:
        single_tokens: How many numbers from 0 up are single tokens in the better spelling.
        leading_space: That spelling has the space inside the token.
        separate_space: The space before a number is a token of its own, which the lens adds to prompts.
        by_digit: Numbers are written one digit at a time.
        prepends_bos: Prompts start with a BOS token.
    """

    title = "Tokenizer audit"
    glossary: ClassVar = {
        "number": ("label", "The first number to take this many tokens."),
        "spelling": ("label", "Whether it is written after a space."),
        "tokens": ("count", "How many tokens it takes."),
        "pieces": ("label", "Those tokens."),
    }

    single_tokens: int
    leading_space: bool
    separate_space: bool
    by_digit: bool
    prepends_bos: bool

    def summary(self) -> str:
        having = "with" if self.leading_space else "without"
        sentences = [f"The first {self.single_tokens:,} numbers are single tokens, {having} a leading space."]
        if self.separate_space:
            sentences.append("The space before a number is a token of its own, so the lens adds it to prompts.")
        sentences.append("A BOS token is prepended." if self.prepends_bos else "No BOS token is prepended.")
        if self.single_tokens >= _FEWEST_FOR_THE_LENS:
            sentences.append("Use mf.fourier_lens and the filters.")
        elif self.by_digit:
            sentences.append("Use problems.at_digit, with mf.fourier.fit_planes or the lens.")
        else:
            sentences.append("Use mf.fourier.fit_planes or mf.fourier.operand_spectrum.")
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """The first number to take each count of tokens."""
        return self.table.drop_duplicates(["spelling", "tokens"])

    def figure(self) -> Figure:
        figure = charts.chart(
            "scatter", self.table, "number", "tokens", facet="spelling", hover_data={"pieces": True}, title=self.title
        )
        return figure.update_yaxes(dtick=1).update_traces(marker_size=4)


def audit_tokenizer(model: Any, *, up_to: int = 1000) -> TokenizerAudit:
    """How a tokenizer spells each number, with and without a leading space.

    Args:
        model: A TransformerLens model, a tokenizer, or the name of a model on the hub.
        up_to: The numbers run from 0 to this, which is at most 100,000.
    """
    check_count("up_to", up_to, 1, _MOST_NUMBERS)
    tokenizer, prepends_bos = tokenizer_of(model)
    spelling, rows = find_spelling(tokenizer), []
    text_of = cache(lambda token: tokenizer.decode([token]))
    for name, lead in (("no space", ""), ("leading space", " ")):
        spelled = continuations(tokenizer, [f"{lead}{number}" for number in range(up_to + 1)])
        for number, ids in enumerate(spelled):
            rows.append({"number": number, "spelling": name, "tokens": len(ids), "pieces": "|".join(map(text_of, ids))})
    return TokenizerAudit(
        table=pd.DataFrame(rows),
        single_tokens=len(spelling.values),
        leading_space=bool(spelling.lead),
        separate_space=spelling.separate_space,
        by_digit=spelling.by_digit,
        prepends_bos=prepends_bos,
        provenance=provenance(model=tokenizer.name_or_path),
    )
