"""The attention heads that write each period."""

from functools import partial
from typing import Any

import pandas as pd
import torch
from einops import einsum
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.verdicts import listed
from mechfourier.data import Problems
from mechfourier.fourier.readout.selection import one_token_answers, read_and_judge
from mechfourier.fourier.space import NumberSpace, wave_name
from mechfourier.fourier.spectra import Spectra, readout_fields, sums_with_answers
from mechfourier.fourier.transform import transform
from mechfourier.plots import charts
from mechfourier.study import Batch, Numbers, Study, Tally

_MOST_SHOWN = 6


class HeadLens(Spectra):
    """The lens's spectra by `layer` and `head`. With the output bias, a layer's heads sum to its attention."""

    title = "Fourier lens by attention head"
    keys = ("layer", "head")

    def summary(self) -> str:
        best = self.overview().head(_MOST_SHOWN).itertuples()
        named = [f"head {row.layer}.{row.head} for {wave_name(self.provenance, row.period)}" for row in best]
        return f"The heads that write a wave most distinctly are {listed(named)}." if named else self._peak_sentence()

    def figure(self) -> Figure:
        peaks = self.overview()
        best = self.table.nlargest(1, "excess") if peaks.empty else peaks.head(_MOST_SHOWN)
        table = self.table[self.table["component"].isin(best["component"])].sort_values("period", kind="stable")
        table = table.assign(panel=[wave_name(self.provenance, period) for period in table["period"]])
        return charts.heatmaps(table, "head", "layer", "magnitude", facet="panel", columns=3, title=self.title)


def head_lens(model: Any, problems: Problems, *, layers: Indices | None = None, numbers: Numbers = None) -> HeadLens:
    """The Fourier lens for each attention head's own output.

    Args:
        model: A TransformerLens decoder.
        problems: What to read. Those whose answer is several tokens are left out, with a note.
        layers: The layers whose heads are read. By default, all.
        numbers: The number space, as in `fourier_lens`.
    """
    study = Study(model, problems, numbers)
    space, parts = NumberSpace(study, edited=True), study.parts
    study, notes = one_token_answers(study)
    study.require_sum("head")
    points, answers = parts.points(["head"], layers), torch.tensor(study.answers)
    heads = parts.units(points[0])
    readouts = {point: space.project(parts.projection(point).float())[:, : space.size] for point in points}

    def through(outputs: Tensor, matrix: Tensor) -> Tensor:
        return einsum(outputs, matrix.to(outputs).unflatten(0, (heads, -1)), "row head i, head i out -> row head out")

    def work(batch: Batch) -> Tally:
        scale, own, by_layer = space.scale(batch[parts.last_residual])[:, None], answers[batch.rows], []
        for point, matrix in readouts.items():
            outputs = batch[point].to(matrix) / scale.to(matrix)
            writes = partial(through, outputs, parts.projection(point))
            by_layer.append(sums_with_answers(transform(through(outputs, matrix)), writes, own, space))
        return Tally(_joined(by_layer))

    total, _, _, warnings = read_and_judge(study, work, sites=[*points, parts.last_residual], label="Heads")
    labels = pd.DataFrame([(point.layer, head) for point in points for head in range(heads)], columns=["layer", "head"])
    return HeadLens(
        **readout_fields(labels, total.sums, space),
        provenance=study.provenance(**space.facts(), outside=len(study) - total.sums["inside"]),
        notes=space.notes + notes + warnings,
    )


def _joined(layers: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The layers' sums as one. Those with a row for each head are stacked, and the rest are the same in all."""
    return {
        name: torch.cat([sums[name].cpu() for sums in layers]) if value.ndim >= 2 else value
        for name, value in layers[0].items()
    }
