"""What each module adds to the right answer's logit."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.edit import Point
from mechfourier.core.errors import warn
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.data.problems import Problems
from mechfourier.data.spelling import Numbers
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.readout.selection import one_token_answers
from mechfourier.fourier.space import NumberSpace
from mechfourier.interventions.intervention import MODULES
from mechfourier.models.backends import backend_of
from mechfourier.models.precision import agree
from mechfourier.models.readout import readout
from mechfourier.models.record import model_facts
from mechfourier.plots import charts
from mechfourier.plots.spectra import SITE_NAMES


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Attribution(Result):
    """One row for the embedding, each module and the readout's bias. Their `logit`s sum to the answer's.

    `margin` is the same less the mean over all numbers: what a module adds to every number decides nothing.
    """

    title = "Attribution"

    def summary(self) -> str:
        totals = self.table.groupby("site")["margin"].sum()
        top = self.table.loc[self.table["margin"].idxmax()]
        where = "" if pd.isna(top.layer) else f" in layer {top.layer}"
        return (
            f"Attention lifts the answer {totals['attn']:.3g} logits above the mean number and the MLPs "
            f"{totals.get('mlp', 0):.3g}. The most, {top.margin:.3g}, comes from {top.site!r}{where}."
        )

    def figure(self) -> Figure:
        table = self.table[self.table["site"].isin(MODULES)].replace({"site": SITE_NAMES})
        labels = {"margin": "answer's logit over the mean number's"}
        return charts.chart("bar", table, "layer", "margin", color="site", labels=labels, title="What each module adds")


def attribute(model: Any, problems: Problems, *, numbers: Numbers = None) -> Attribution:
    """Split the right answer's logit, before any soft cap, among the layers' attention and MLP outputs.

    Args:
        model: A TransformerLens decoder.
        problems: The problems to read. Those whose answer is several tokens are left out, with a note.
        numbers: The number space, over which `margin` takes its mean. By default, the tokenizer's longest run of
            numbers from 0.
    """
    backend = backend_of(model)
    space = NumberSpace(backend, numbers, problems=problems)
    chosen = one_token_answers(backend, problems, space.spelling)
    ids, which = chosen.answer_ids.unique(return_inverse=True)
    answers = readout(backend, ids.tolist())
    directions = torch.stack([answers.directions, answers.directions - space.readout.directions.mean(0)], dim=-1)
    writers, final = (Point("embed"), *backend.points(backend.writers())), backend.last_residual

    def work(batch: PromptBatch) -> Tally:
        reading, top = chosen.read(batch, (*writers, final))
        residual = reading.states[final]
        writes = reading.stacked(writers).to(residual)
        added = writes @ directions[which[batch.rows]].to(writes) / answers.scale(residual)[:, None]
        broken = torch.tensor(not agree(writes.sum(1), residual, backend.dtype))
        return Tally({"broken": broken}, rows={"added": added, "top": top})

    total = chosen.prompts.total(work, "Attribution")
    bias = torch.stack([answers.bias, answers.bias - space.readout.bias.mean()], dim=-1)[which]
    added = torch.cat([total.rows["added"].double(), bias[:, None]], dim=1)
    rows = []
    for (site, layer), (logit, margin) in zip([*writers, Point("bias")], added.permute(1, 2, 0), strict=True):
        rows.append({"site": site, "layer": layer, "logit": float(logit.mean()), **ratio_columns("margin", margin)})
    notes = chosen.notes_after(total.rows["top"])
    if total.sums["broken"]:
        notes.append(warn("A hook edits the residual stream itself, so these rows do not sum to the logit."))
    made = provenance(**model_facts(backend), **space.facts(), examples=len(added))
    return Attribution(table=pd.DataFrame(rows).astype({"layer": "Int64"}), provenance=made, notes=notes)
