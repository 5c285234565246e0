"""What each module adds to the right answer's logit."""

from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.edit import Point
from mechfourier.core.result import Result
from mechfourier.core.stats import ratio_columns
from mechfourier.data import Problems
from mechfourier.fourier.readout.selection import one_token_answers, read_and_judge
from mechfourier.fourier.space import NumberSpace
from mechfourier.interventions import MODULES
from mechfourier.plots import charts
from mechfourier.plots.theme import SITE_NAMES
from mechfourier.study import Batch, Numbers, Study, Tally


class Attribution(Result):
    """One row for the embedding, each module and the readout's bias. Their `logit`s sum to the answer's.

    `margin` is the same less the mean over all numbers: what a module adds to every number decides nothing. Under an
    intervention or a hook, the row "resid" holds what those add to the residual stream itself.
    """

    title = "Attribution"

    def summary(self) -> str:
        totals = self.table.groupby("site")["margin"].sum()
        top = self.table.loc[self.table["margin"].idxmax()]
        writer = SITE_NAMES.get(top.site, top.site) + ("" if pd.isna(top.layer) else f" {top.layer}")
        return (
            f"Attention lifts the answer {totals['attn']:.3g} logits above the mean number and the MLPs "
            f"{totals.get('mlp', 0):.3g}. The most, {top.margin:.3g}, comes from {writer}."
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
    study = Study(model, problems, numbers)
    space, parts = NumberSpace(study, edited=True), study.parts
    study, notes = one_token_answers(study)
    ids, which = torch.tensor(study.answer_ids)[:, 0].unique(return_inverse=True)
    answers = study.readout(ids.tolist(), edited=True)
    directions = torch.stack([answers.directions, answers.directions - space.readout.directions.mean(0)], dim=-1)
    writers = [Point("embed"), *parts.points(parts.writers())]

    def work(batch: Batch) -> Tally:
        writes, residual = batch.stacked(), batch[parts.last_residual]
        writes[:, :-1] *= writes.new_tensor([[parts.carried(point)] for point in writers])
        writes[:, -1] = residual - writes[:, :-1].sum(1)  # What a hook on the residual itself has added.
        return Tally(
            rows={"added": writes @ directions[which[batch.rows]].to(writes) / answers.scale(residual)[:, None]}
        )

    total, _, _, warnings = read_and_judge(study, work, sites=[*writers, parts.last_residual], label="Attribution")
    bias = torch.stack([answers.bias, answers.bias - space.readout.bias.mean()], dim=-1)[which]
    added = torch.cat([total.rows["added"].double(), bias[:, None]], dim=1).permute(1, 2, 0)
    made = study.provenance(**space.facts())
    rows = [
        {"site": site, "layer": layer, "logit": float(logit.mean()), **ratio_columns("margin", margin)}
        for (site, layer), (logit, margin) in zip([*writers, Point("resid"), Point("bias")], added, strict=True)
        if site != "resid" or made["active"]
    ]
    return Attribution(table=pd.DataFrame(rows).astype({"layer": "Int64"}), provenance=made, notes=notes + warnings)
