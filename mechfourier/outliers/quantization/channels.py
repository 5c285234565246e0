"""The range of every linear layer's input channels, which decides how well a model quantises."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.result import Result, provenance
from mechfourier.engine.samples import Samples
from mechfourier.models.backends import backend_of
from mechfourier.outliers.quantization.calibration import input_maxima
from mechfourier.plots import charts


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
        table = self.table.assign(order=range(len(self.table)))
        table = charts.series(table, {"largest": "widest channel", "median": "median channel"}, "magnitude")
        labels = {"order": "linear layer, in order", "magnitude": "largest magnitude"}
        hover = {"module": True, "channel": True}
        return charts.chart(
            "scatter",
            table,
            "order",
            "magnitude",
            color="series",
            labels=labels,
            log_y=True,
            hover_data=hover,
            title=self.title,
        )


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
    backend = backend_of(model)
    backend.require_unfolded("Measuring the linear layers' inputs")
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed, scored=False)
    maxima = input_maxima(samples, backend.linear_inputs(), "Channel ranges", head=True, skip_massive=skip_massive)
    maxima = {name: values.float() for name, values in maxima.items()}
    table = pd.DataFrame(
        {
            "module": name,
            "channel": int(values.argmax()),
            "largest": float(values.max()),
            "median": float(values.median()),
        }
        for name, values in maxima.items()
    )
    table["ratio"] = table["largest"] / table["median"]
    return ChannelRanges(
        table=table, maxima=maxima, provenance=provenance(**samples.facts(), skip_massive=skip_massive)
    )
