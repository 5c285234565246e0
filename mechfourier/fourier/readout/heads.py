"""The attention heads that write each period."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from einops import einsum
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.result import provenance
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.readout.selection import one_token_answers
from mechfourier.fourier.space import NumberSpace, wave_name
from mechfourier.fourier.spectra import Spectra, length_sums, readout_fields, sums_of, tracking_sums
from mechfourier.fourier.transform import transform
from mechfourier.models.backends import backend_of
from mechfourier.models.readout import require_linear_writers
from mechfourier.models.record import model_facts
from mechfourier.plots import charts

_MOST_SHOWN = 6


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HeadLens(Spectra):
    """The lens's spectra by `layer` and `head`. With the output bias, a layer's heads sum to its attention."""

    title = "Fourier lens by attention head"
    keys = ("layer", "head")

    def summary(self) -> str:
        best = self.overview().head(_MOST_SHOWN).itertuples()
        named = [f"{wave_name(self.provenance, row.period)} by head {row.layer}.{row.head}" for row in best]
        return f"Written most distinctly: {', '.join(named)}." if named else self._peak_sentence()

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
    backend = backend_of(model)
    space = NumberSpace(backend, numbers, problems=problems)
    chosen = one_token_answers(backend, problems, space.spelling)
    require_linear_writers(backend, "head")
    points, last = backend.points(["head"], layers), backend.last_residual
    heads = backend.units(points[0])
    readouts = {point: space.project(backend.projection(point).float())[:, : space.size] for point in points}

    def work(batch: PromptBatch) -> Tally:
        reading, top = chosen.read(batch, (*points, last))
        scale, parts = space.scale(reading.states[last]), []
        for point, matrix in readouts.items():
            outputs = reading.states[point].flatten(1).to(matrix) / scale.to(matrix)
            outputs, by_head = outputs.unflatten(1, (heads, -1)), matrix.unflatten(0, (heads, -1))
            coefficients = transform(einsum(outputs, by_head, "row head unit, head unit number -> row head number"))
            parts.append(sums_of(coefficients) | tracking_sums(coefficients, chosen.answers[batch.rows], space))
            if space.is_short:
                weight = backend.projection(point).to(matrix).unflatten(0, (heads, -1))
                writes = einsum(outputs, weight, "row head unit, head unit width -> row head width")
                parts[-1] |= length_sums(writes, chosen.answers[batch.rows], space)
        return Tally(_joined(parts), rows={"top": top})

    total = chosen.prompts.total(work, "Heads")
    labels = pd.DataFrame([(point.layer, head) for point in points for head in range(heads)], columns=["layer", "head"])
    return HeadLens(
        **readout_fields(labels, total.sums, space),
        provenance=provenance(
            **model_facts(backend),
            **space.facts(),
            examples=len(chosen.prompts),
            outside=len(chosen.prompts) - total.sums["inside"],
        ),
        notes=space.notes + chosen.notes_after(total.rows["top"]),
    )


def _joined(layers: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The layers' sums as one. Those with a row for each head are stacked, and the rest are the same in all."""
    return {
        name: torch.cat([sums[name].cpu() for sums in layers]) if value.ndim >= 2 else value
        for name, value in layers[0].items()
    }
