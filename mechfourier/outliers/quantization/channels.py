"""The range of every linear layer's input channels, which decides how well a model quantises."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.result import Result
from mechfourier.plots import charts
from mechfourier.study import Study


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ChannelRanges(Result):
    """For each linear `module`: its widest input `channel`, that one's `largest` magnitude, the `median` channel's,
    and their `ratio`.

    Attributes:
        maxima: For each module, every input channel's largest magnitude.
    """

    title = "Input ranges of the linear layers"
    glossary: ClassVar = {
        "module": ("label", "The linear layer whose input is measured."),
        "channel": ("label", "The input channel with the largest magnitude."),
        "largest": ("number", "That channel's largest magnitude."),
        "median": ("number", "The median channel's largest magnitude."),
        "ratio": ("ratio", "The largest over the median. A high ratio makes the input hard to quantise."),
    }

    maxima: dict[str, Tensor]

    def summary(self) -> str:
        top = self.overview().iloc[0]
        return (
            f"The most uneven input is that of {top.module}: channel {top.channel} reaches {top.largest:.3g}, "
            f"{top.ratio:.0f} times the median channel."
        )

    def overview(self) -> pd.DataFrame:
        """The ten most uneven inputs."""
        return self.table.nlargest(10, "ratio")

    def figure(self) -> Figure:
        table, names = self.table.reset_index(names="order"), {"largest": "widest channel", "median": "median channel"}
        labels = {"order": "linear layer, in order", "magnitude": "largest magnitude"}
        options: dict[str, Any] = {"labels": labels, "hover_data": {"module": True, "channel": True}, "log_y": True}
        return charts.lines(table, "order", names, "magnitude", kind="scatter", title=self.title, **options)


def channel_ranges(
    model: Any,
    data: Any,
    *,
    skip_massive: bool = False,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> ChannelRanges:
    """Each channel's largest magnitude at the input of every linear layer, the head included.

    Args:
        model: A TransformerLens model with unfolded weights.
        data: Texts, images or audio.
        skip_massive: Leave out the tokens that hold a massive value, to see how much of the range is theirs.
        sample: Use this many pieces of the data, drawn at random.
        max_tokens: Texts are split into pieces of at most this length.
        seed: Fixes the sample.
    """
    study = Study(model, data, sample=sample, max_tokens=max_tokens, seed=seed)
    return ranges_of(study.unscored(), skip_massive=skip_massive)


def ranges_of(study: Study, *, skip_massive: bool = False) -> ChannelRanges:
    maxima = study.input_ranges(skip_massive=skip_massive)
    rows = [(name, int(own.argmax()), float(own.max()), float(own.median())) for name, own in maxima.items()]
    table = pd.DataFrame(rows, columns=["module", "channel", "largest", "median"])
    table["ratio"] = table["largest"] / table["median"]
    return ChannelRanges(table=table, maxima=maxima, provenance=study.provenance(skip_massive=skip_massive))
