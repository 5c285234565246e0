"""The result of pre-training under each scheme."""

from dataclasses import dataclass, field
from typing import ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.plots import charts
from mechfourier.plots.signs import signs_over_time
from mechfourier.training.unigram import learning_verdict


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SchemeComparison(Result):
    """For each `scheme` and what is `removed`: held-out masked-LM `loss`, `damage`, and any fine-tuned `score`.

    The dimensions are a model's outliers, or its two most damaging if it has none; `outlier` says which.

    Attributes:
        curves: By `scheme` and `step`: the `train_loss`, and on fixed held-out sequences the `validation_loss` and
            the `unigram_loss`, which is that of guessing by the frequencies of the scheme's training tokens.
        signs: By `scheme`, `step` and `layer`, on those sequences: the `kurtosis`, the largest `dim`, and its `ratio`
            to the median dimension. They are early signs, and only damage makes an outlier.
        learning: For each `scheme`, on all the held-out texts: the `loss`, the `unigram_loss`, the `gain` of the one
            over the other with its interval, and `uses_context`, which says that the gain is clearly above 0.1 nats.
    """

    title = "Pre-training schemes"
    glossary: ClassVar = {
        "scheme": ("label", "How the corpus was cut and sampled for pre-training."),
        "outlier": ("verdict", "Whether the dimensions are outliers, or only the model's two most damaging."),
        "score": ("share", "The score after fine-tuning."),
    }

    curves: pd.DataFrame
    signs: pd.DataFrame = field(default_factory=pd.DataFrame)
    learning: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        sentences, learnt = [], {row["scheme"]: row for row in self.learning.to_dict("records")}
        for scheme, rows in self.table.groupby("scheme", sort=False):
            outliers = ", ".join(rows["removed"][rows["outlier"]]) or "none"
            sentences.append(f"{scheme}: loss {rows['loss'].iloc[0]:.2f}, outliers {outliers}.")
            if scheme in learnt:
                sentences.append(f"It {learning_verdict(learnt[scheme])}.")
        return " ".join(sentences)

    def figure(self) -> Figure:
        table, labels = self.table[self.table["removed"] != "none"], {"damage": "rise in masked-LM loss"}
        figure = charts.chart("bar", table, "removed", "damage", facet="scheme", labels=labels, title=self.title)
        return figure.update_xaxes(matches=None)

    def figures(self) -> list[Figure]:
        if self.signs.empty:
            return [self.figure(), self.curve_figure()]
        return [self.figure(), self.sign_figure(), self.curve_figure()]

    def sign_figure(self) -> Figure:
        """Each layer's early signs by step, beside the held-out loss and that of token frequencies alone."""
        if self.signs.empty:
            raise InputError("This run logged no early signs. `emergence` measures them in its checkpoints.")
        losses = self.curves.rename(columns={"validation_loss": "loss"})
        return signs_over_time(self.signs, losses, "step", rows="scheme")

    def curve_figure(self) -> Figure:
        """The training losses. SENTENCE_FREQ's is higher because its targets are noisier."""
        return charts.chart("line", self.curves, "step", "train_loss", color="scheme", title="Pre-training loss")
