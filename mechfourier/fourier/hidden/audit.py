"""How a tokenizer spells numbers, and so which analyses it allows."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import check_count
from mechfourier.core.result import Result, provenance
from mechfourier.data.spelling import continuation, find_spelling, single_token_runs
from mechfourier.models import hub
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TokenizerAudit(Result):
    """Each `number` in each `spelling`: how many `tokens` it takes, and those `pieces`.

    Attributes:
        single_tokens: How many numbers from 0 up are single tokens in the better spelling.
        leading_space: That spelling has the space inside the token.
        separate_space: The space before a number is a token of its own, and is added to prompts.
        by_digit: Numbers are written one digit at a time.
        prepends_bos: Prompts start with a BOS token.
    """

    title = "Tokenizer audit"

    single_tokens: int
    leading_space: bool
    separate_space: bool
    by_digit: bool
    prepends_bos: bool

    def summary(self) -> str:
        having = "with" if self.leading_space else "without"
        spelling = f"The first {self.single_tokens:,} numbers are single tokens, {having} a leading space."
        space = " The space before a number is a token of its own, so it is added to prompts." * self.separate_space
        use = (
            "mf.fourier_lens and the filters"
            if self.single_tokens >= 20
            else "mf.fourier.operand_spectrum" + " or mf.fourier.digit_lens" * self.by_digit
        )
        return f"{spelling}{space} {'A' if self.prepends_bos else 'No'} BOS token is prepended. Use {use}."

    def overview(self) -> pd.DataFrame:
        """The first number to take each count of tokens."""
        return self.table.drop_duplicates(["spelling", "tokens"])

    def figure(self) -> Figure:
        figure = charts.chart(
            "scatter", self.table, "number", "tokens", facet="spelling", hover_data={"pieces": True}, title=self.title
        )
        return figure.update_yaxes(dtick=1).update_traces(marker_size=4)


def audit_tokenizer(model: Any, *, up_to: int = 1000) -> TokenizerAudit:
    """Spell every number from 0 to `up_to`, with a model's tokenizer, a tokenizer, or the one of a hub name."""
    check_count("up_to", up_to)
    is_model = hasattr(model, "hook_dict")
    tokenizer = hub.resolve(model).preprocessor() if isinstance(model, str) else model.tokenizer if is_model else model
    spelling = find_spelling(tokenizer)
    rows = [
        {"number": number, "spelling": name, "tokens": len(ids), "pieces": "|".join(tokenizer.decode([i]) for i in ids)}
        for name, lead in (("no space", ""), ("leading space", " "))
        for number in range(up_to + 1)
        for ids in [continuation(tokenizer, f"{lead}{number}")]
    ]
    return TokenizerAudit(
        table=pd.DataFrame(rows),
        single_tokens=len(spelling.values),
        leading_space=bool(spelling.lead),
        separate_space=spelling.separate_space,
        by_digit=spelling.by_digit,
        prepends_bos=model.cfg.default_prepend_bos if is_model else hub.prepends_bos(tokenizer),
        provenance=provenance(model=tokenizer.name_or_path, runs=single_token_runs(tokenizer)),
    )
