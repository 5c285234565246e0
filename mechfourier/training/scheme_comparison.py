"""The result of pre-training under each scheme."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.stats import ratio_interval
from mechfourier.core.verdicts import listed
from mechfourier.plots import charts
from mechfourier.plots.signs import signs_over_time
from mechfourier.training.watching import LEAST_GAIN, learning_verdict


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SchemeComparison(Result):
    """For each `scheme` and what is `removed`: held-out masked-LM `loss`, `damage`, and any fine-tuned `score`.

    The dimensions are a model's outliers, or its two most damaging if it has none; `outlier` says which.

    Attributes:
        curves: By `scheme` and `step`: the `train_loss`, and on a sample of the held-out texts the `validation_loss`,
            the `unigram_loss` of guessing by the frequencies of the scheme's training tokens, and the `gain` of the one
            over the other. `uses_context` says that the gain is clearly above 0.1 nats.
        signs: By `scheme`, `step` and `layer`, on that sample: the `kurtosis`, the largest `dim`, and its `ratio` to
            the median dimension. They are early signs, and only damage makes an outlier.
        learning: Each scheme's `loss` and gain at its last step.
        matched: Each scheme at the `step` whose gain is nearest to the least that any ends with: how many `outliers` it
            has there, and the `damage` of the dimension that does most.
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
    matched: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        counts = self.table.groupby("scheme", sort=False)["outlier"].sum()
        sentences = [f"The number of outliers is {listed(f'{n} under {scheme}' for scheme, n in counts.items())}."]
        weak = [row for row in self.learning.to_dict("records") if not row["uses_context"]]
        sentences += [f"{row['scheme']} {learning_verdict(row)}, so it tests nothing." for row in weak]
        if len(counts) > 1 and len(self.matched) and not weak:
            sentences.append(self._at_equal_gain())
        return " ".join(sentences)

    def _at_equal_gain(self) -> str:
        gains, damage = (self.matched.pivot_table(name, "seed", "scheme", sort=False) for name in ("gain", "damage"))
        if (gap := (gains.max(axis=1) - gains.min(axis=1)).max()) > LEAST_GAIN:
            return f"Their nearest checkpoints differ by {gap:.2f} in gain, so they are not compared. Save more often."
        first, *others = damage.columns
        changes = []
        for scheme in others:
            by_seed = torch.tensor((damage[scheme] - damage[first]).to_numpy())
            change, low, high = ratio_interval(by_seed, torch.ones_like(by_seed))
            changes.append(f"{scheme} by {change:+.2f}" + f" ({low:+.2f} to {high:+.2f})" * (len(damage) > 1))
        return (
            f"At an equal gain over token frequencies, the worst dimension costs {damage[first].mean():.2f} under "
            f"{first}. Over {len(damage)} seed{'s' * (len(damage) > 1)}, that changes under {listed(changes)}."
        )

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


def at_equal_gain(curves: pd.DataFrame, outliers: Callable[[str, int], dict[str, Any]]) -> pd.DataFrame:
    """The table `matched`. A model that has learnt less has less to lose, so the last steps are no fair comparison."""
    gap = (curves["gain"] - curves.groupby("scheme")["gain"].last().min()).abs()
    nearest, rows = curves.loc[gap[curves["step"] > 0].groupby(curves["scheme"], sort=False).idxmin()], []
    for row in nearest[["scheme", "step", "gain", "gain_low", "gain_high"]].to_dict("records"):
        table = pd.DataFrame(outliers(row["scheme"], row["step"])["rows"])
        worst = table.loc[table["damage"][table["removed"].str.isdigit()].idxmax()]
        rows.append(row | {"outliers": table["outlier"].sum()} | worst.filter(regex="removed|damage").to_dict())
    return pd.DataFrame(rows)
