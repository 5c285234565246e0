"""Numbers as a helix (Kantamneni and Tegmark 2025): fitting one, and running the model on the fit."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import kl_div

from mechfourier.core.edit import Edit, Indices, Point
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import ratio_columns
from mechfourier.engine.legacy import over_prompts
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.hidden.operands import VALUES, last_states, sweep_prompts
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import charts

_LEADING_COMPONENTS = 100


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HelixFit(Result):
    """For each `layer` and `fit`, on held-out numbers: the variance explained (`r2`), and the effect of patching it in.

    `recovered` is the share of the divergence between two numbers' outputs that patching undoes: 1 is all of it.
    `agreement` is how often the top token becomes that of the number patched in.
    """

    title = "Helix"

    def summary(self) -> str:
        best = self.overview()
        fits = ", ".join(f"{row.fit} {row.recovered:.0%}" for row in best.itertuples())
        return f"In layer {best['layer'].iloc[0]}, where the helix does best, patching recovers: {fits}."

    def overview(self) -> pd.DataFrame:
        """The layer in which the helix recovers most."""
        helix = self.table[self.table["fit"] == "helix"]
        return self.table[self.table["layer"] == helix["layer"][helix["recovered"].idxmax()]]

    def figure(self) -> Figure:
        labels, title = (
            {"recovered": "divergence recovered"},
            f"Patching a fit of the number into {self.provenance['model']}",
        )
        return charts.chart(
            "line", self.table, "layer", "recovered", color="fit", labels=labels, percent=True, title=title
        )


def helix_features(values: Float[Tensor, " value"], periods: Sequence[float]) -> Float[Tensor, "value feature"]:
    """`[a, cos(2πa/T), sin(2πa/T), ...]`, without the sine of period 2, which is zero on whole numbers."""
    columns = [values / values.abs().max()]
    for period in periods:
        angles = 2 * math.pi * values / period
        columns += [angles.cos()] if period == 2 else [angles.cos(), angles.sin()]
    return torch.stack(columns, dim=1)


def fits_of(
    states: Float[Tensor, "value d_model"], features: dict[str, Tensor], known: list[int], held_out: list[int]
) -> dict[str, Tensor]:
    """The held-out states as each set of features predicts them, as a PCA of that size gives them, and as they are."""
    mean = states[known].mean(0)
    axes = torch.linalg.svd(states[known] - mean, full_matrices=False).Vh[:_LEADING_COMPONENTS]
    scores, fits = (states - mean) @ axes.T, {}
    for name, columns in features.items():
        centred = columns - columns[known].mean(0)
        fits[name] = mean + centred[held_out] @ torch.linalg.pinv(centred[known]) @ scores[known] @ axes
    size = features["helix"].shape[1]
    return fits | {"PCA": mean + scores[held_out, :size] @ axes[:size], "true state": states[held_out]}


def fit_helix(
    model: Any,
    *,
    template: str = "The number after {a} is",
    values: range = VALUES,
    periods: Sequence[float] = (2, 5, 10, 100),
    layers: Indices | None = None,
    seed: int = 0,
) -> HelixFit:
    """Fit a helix to the residual at a number, and patch it into runs on other numbers.

    A fifth of the values are held out of the fit and used for the patching. The helix is compared with the true
    state, with a PCA of the same size, and with a helix of random periods.

    Args:
        model: A TransformerLens decoder.
        template: A prompt that goes on after `{a}`. A number of several tokens is patched at its last.
        values: The numbers.
        periods: The helix's periods.
        layers: By default, up to six spread over the model, before its last.
        seed: Fixes the held-out numbers, their partners and the random periods.
    """
    backend, rng = backend_of(model), random.Random(seed)
    periods = np.atleast_1d(periods).tolist()
    if not periods or min(periods) < 2:
        raise InputError(f"periods={periods!r} must list periods of 2 or more.")
    prompts = sweep_prompts(backend, template, values)
    openings = sweep_prompts(backend, template[: template.find("}", template.rfind("{a")) + 1], values)
    rest = {
        len(whole) - len(start) if whole[: len(start)] == start else 0
        for whole, start in zip(prompts, openings, strict=True)
    }
    if len(rest) > 1 or 0 in rest:
        raise InputError(
            f"The template {template!r} must go on after {{a}}, with tokens of its own. Try adding a space."
        )
    spread = np.linspace(0, max(backend.n_layers - 2, 0), 6).round().astype(int)
    chosen = backend.layers(spread if layers is None else layers)
    order = rng.sample(range(len(values)), len(values))
    held_out, known = order[: len(order) // 5], order[len(order) // 5 :]
    # A partner of as many tokens, so that only the number differs and not its position.
    alike = [[row for row in known if len(prompts[row]) == len(prompts[own])] or known for own in held_out]
    partners = [rng.choice(rows) for rows in alike]
    numbers = torch.tensor(values, dtype=torch.float64)
    features = {"helix": helix_features(numbers, periods)}
    unrelated = helix_features(
        numbers, [math.exp(rng.uniform(math.log(2), math.log(max(periods) + 1))) for _ in periods]
    )
    features["random periods"] = unrelated[:, : features["helix"].shape[1]]

    fits, rows = {}, []
    for layer, states in zip(chosen, last_states(backend, openings, chosen).double(), strict=True):
        variance = (states[held_out] - states[known].mean(0)).square().sum()
        for name, fit in fits_of(states, features, known, held_out).items():
            fits[layer, name] = fit
            rows.append(
                {"layer": layer, "fit": name, "r2": 1 - float((fit - states[held_out]).square().sum() / variance)}
            )
    divergence, agrees = _patch(
        backend, [prompts[row] for row in held_out], [prompts[row] for row in partners], fits, -1 - min(rest)
    )
    if not divergence[:, 0].mean() > 1e-7:
        raise InputError(f"The output after {template!r} does not depend on the number, so patching can show nothing.")
    for index, row in enumerate(rows, 1):
        row |= ratio_columns("recovered", divergence[:, 0] - divergence[:, index], divergence[:, 0])
        row["agreement"] = float(agrees[:, index].double().mean())
    facts = {"template": template, "values": values, "periods": periods, "held_out": len(held_out), "seed": seed}
    facts["unpatched_agreement"] = float(agrees[:, 0].double().mean())
    return HelixFit(table=pd.DataFrame(rows), provenance=provenance(**model_facts(backend), **facts))


def _patch(
    backend: Backend,
    own: list[list[int]],
    partners: list[list[int]],
    fits: dict[tuple[int, str], Tensor],
    position: int,
) -> tuple[Tensor, Tensor]:
    """Divergence from each number's own output, and agreement with it: unpatched, then with each fit patched in."""
    wanted = over_prompts(
        backend, own, lambda batch: Tally(rows={"own": batch.run().logits.log_softmax(-1)}), "Helix"
    ).rows["own"]

    def work(batch: PromptBatch) -> Tally:
        def patch(layer: int, fit: Tensor) -> list[Edit]:
            return [Edit((Point("resid", layer),), lambda x, _: fit[batch.rows].to(x), (position,))]

        divergences, agreements = [], []
        for edits in [[], *(patch(layer, fit) for (layer, _), fit in fits.items())]:
            got = batch.run(edits).logits.log_softmax(-1).cpu()
            divergences.append(kl_div(got, wanted[batch.rows], log_target=True, reduction="none").sum(-1))
            agreements.append(got.argmax(-1) == wanted[batch.rows].argmax(-1))
        return Tally(rows={"divergence": torch.stack(divergences, dim=1), "agrees": torch.stack(agreements, dim=1)})

    trial = [Edit((Point("resid", max(fits)[0]),), lambda x, _: x / 2, (position,))]
    total = over_prompts(backend, partners, work, "Patching the helix", trial=trial)
    return total.rows["divergence"].double(), total.rows["agrees"]
