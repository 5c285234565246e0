"""One prompt up close: its logits over the numbers, and the waves that they are made of."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.errors import InputError, check_count
from mechfourier.core.options import options
from mechfourier.core.result import Result
from mechfourier.core.tables import long_table
from mechfourier.data import Problems
from mechfourier.fourier.readout.lens import stream_logits, stream_points
from mechfourier.fourier.space import CUTOFF_PERIOD, NumberSpace
from mechfourier.fourier.transform import transform, waves
from mechfourier.plots import number_line
from mechfourier.study import Numbers, Study


class NumberLogits(Result):
    """The `logit` of each `number` by `site` and `layer`, for one prompt."""

    title = "Logits over the numbers"

    def summary(self) -> str:
        tops = ", ".join(map(str, self.overview()["resid"]))
        return f"After {self.provenance['prompt']!r}, the residual's top number by layer is {tops}."

    def overview(self) -> pd.DataFrame:
        """Each site's top number, by layer."""
        tops = self.table.loc[self.table.groupby(["site", "layer"])["logit"].idxmax()]
        return tops.pivot(index="layer", columns="site", values="number").rename_axis(columns=None).reset_index()

    def figure(self) -> Figure:
        return number_line.logits_by_layer(self.table, self.provenance["answer"], title=self.provenance["prompt"])


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Reconstruction(Result):
    """The final logits' largest components. In row k, `prediction` is the top number of the first k waves' sum.

    Attributes:
        waves: Each component over the numbers, in the table's order.
    """

    title = "Reconstruction from waves"

    waves: Float[Tensor, "top number"]

    def summary(self) -> str:
        final, path = self.provenance["prediction"], self.table["prediction"].to_numpy()
        if path[-1] != final:
            return f"The top {len(path)} waves peak at {path[-1]}, and all of them at {final}."
        settled = 1 + max(np.flatnonzero(path != final) + 1, default=0)
        needed = "The largest wave alone peaks" if settled == 1 else f"The sum of the {settled} largest waves peaks"
        return f"{needed} at {final}, as the logits do, and the other top waves keep it there."

    def figure(self) -> Figure:
        facts = self.provenance
        marked = facts["prediction"] if facts["answer"] is None else facts["answer"]
        return number_line.wave_sum(
            self.table, self.waves.numpy(), facts["first_number"], marked, title=facts["prompt"]
        )


def number_logits(
    model: Any, prompt: str | Problems, *, convention: str = "exact", numbers: Numbers = None
) -> NumberLogits:
    """What each layer's attention, MLP and residual say about every number, for one prompt or problem.

    Args:
        model: A TransformerLens decoder.
        prompt: One prompt as a string, or a `Problems` that holds one problem.
        convention: "exact" reads through the model's own final norm, on an orthonormal basis. "paper" uses the raw
            unembedding and the basis of Zhou et al.
        numbers: The number space: a count, a range or a list of tokens. By default, the tokenizer's longest run of
            numbers from 0.
    """
    space, logits, facts = _read(model, prompt, convention, numbers)
    parts = Study(model).parts
    axes = {"site": [*parts.writers(), "resid"], "layer": parts.layers(), "number": space.spelling.values}
    return NumberLogits(table=long_table(axes, logit=logits), provenance=facts, notes=space.notes)


def reconstruct(
    model: Any,
    prompt: str | Problems,
    *,
    top: int = 10,
    cutoff_period: float = CUTOFF_PERIOD,
    convention: str = "exact",
    numbers: Numbers = None,
) -> Reconstruction:
    """The largest components of one prompt's final logits as waves, and their sum as more of them are added.

    Args:
        model: A TransformerLens decoder.
        prompt: One prompt as a string, or a `Problems` that holds one problem.
        top: How many components to take.
        cutoff_period: The table's `band` is "high" for periods up to this, and "low" for longer ones.
        convention: "exact" reads through the model's own final norm, on an orthonormal basis. "paper" uses the raw
            unembedding and the basis of Zhou et al.
        numbers: The number space: a count, a range or a list of tokens. By default, the tokenizer's longest run of
            numbers from 0.
    """
    check_count("top", top)
    space, logits, facts = _read(model, prompt, convention, numbers)
    final = logits[-1, -1, : space.size]
    coefficients = transform(final, convention)
    magnitude, order = coefficients.abs().topk(min(top, len(coefficients)))
    largest, periods = waves(coefficients, space.size, convention)[order], space.periods[order].numpy()
    table = pd.DataFrame({"k": range(1, len(order) + 1), "component": order.numpy() + 1, "period": periods})
    if space.spelling.ids:
        table.insert(1, "frequency", table["component"])
    table["band"] = np.where(periods <= cutoff_period * (1 + 1e-9), "high", "low")
    table["magnitude"] = magnitude.numpy()
    table["prediction"] = largest.cumsum(0).argmax(1).numpy() + space.start
    made = facts | {"prediction": int(final.argmax()) + space.start, "first_number": space.start}
    return Reconstruction(table=table, waves=largest.float(), provenance=made, notes=space.notes)


def _read(model: Any, prompt: str | Problems, convention: str, numbers: Numbers) -> tuple[NumberSpace, Tensor, dict]:
    """The number space, one prompt's logits by site and layer, and the provenance."""
    study = Study(model, None if isinstance(prompt, str) else prompt, numbers)
    space = NumberSpace(study, convention, edited=True)
    if isinstance(prompt, str):
        study = Study(model, Problems([prompt], [space.start]), space.spelling)
    if len(study) != 1:
        raise InputError(f"This reads one prompt, but got {len(study):,}. Pass problems[0], for example.")
    with options(distribute=False):
        logits = study.total(lambda batch: stream_logits(space, batch)[0], sites=stream_points(study.parts))
    answer = None if isinstance(prompt, str) else study.answers[0]
    return space, logits, study.provenance(**space.facts(), prompt=study.prompts[0], answer=answer)
