"""The range of every linear layer's input channels, which decides how well a model quantises."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.result import Result, provenance
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import backend_of
from mechfourier.models.backends.base import unwrapped
from mechfourier.models.forward import forward
from mechfourier.models.hooks import intercepted, tapped
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ChannelRanges(Result):
    """For each linear `module`: its widest input `channel`, that one's `largest` magnitude, the `median` channel's,
    and their `ratio`.

    Attributes:
        maxima: For each module, every input channel's largest magnitude.
    """

    title = "Input ranges of the linear layers"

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
    model: Any, data: Any, *, sample: int | None = None, max_tokens: int | None = None, seed: int = 0
) -> ChannelRanges:
    """Each channel's largest magnitude at the input of every linear layer. Options as in `dim_damage`."""
    backend = backend_of(model)
    backend.require_unfolded("Measuring the linear layers' inputs")
    samples = Samples(backend, data, sample=sample, max_tokens=max_tokens, seed=seed, scored=False)

    def work(batch: SampleBatch) -> Tally:
        tally = Tally()

        def note(name: str, x: Tensor) -> None:
            has_padding = batch.real is not None and x.shape[:2] == batch.real.shape and x.ndim > 2
            vectors = x[batch.real.to(x.device)].flatten(1) if has_padding else x.flatten(0, -2)
            tally.maxima[name] = vectors.abs().amax(0).float()

        with ExitStack() as stack:
            for name, (module, is_input) in backend.linear_inputs().items():
                if is_input:
                    stack.enter_context(intercepted(backend, module, lambda args, _, name=name: note(name, args[0])))  # type: ignore[misc]
                else:
                    stack.enter_context(tapped(backend, module, lambda x, name=name: note(name, x)))  # type: ignore[misc]
            if batch.inputs.shortcuts and backend.head in ("causal", "masked"):  # Nothing reads the logits.
                last = unwrapped(backend.unembedding)
                stack.enter_context(intercepted(backend, last, lambda args, kwargs: ((args[0][:, :1],), kwargs)))
            forward(backend, replace(batch.inputs, scored=None))
        return tally

    maxima = samples.total(work, "Channel ranges").maxima
    rows = [
        (name, int(values.argmax()), float(values.max()), float(values.median())) for name, values in maxima.items()
    ]
    table = pd.DataFrame(rows, columns=["module", "channel", "largest", "median"])
    return ChannelRanges(
        table=table.assign(ratio=table["largest"] / table["median"]),
        maxima=maxima,
        provenance=provenance(**samples.facts()),
    )
