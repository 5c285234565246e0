"""Linear probes for a number's residues."""

from collections.abc import Sequence
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import one_hot

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.stats import interval_columns, paired_rate_interval, rate_interval
from mechfourier.fourier.arguments import bounded
from mechfourier.fourier.hidden.operands import TEMPLATE, VALUES, last_states, operand_study
from mechfourier.fourier.hidden.reading import (
    GLOSSARY,
    Folds,
    HeldOut,
    Ridge,
    Tokens,
    best_rows,
    failures,
    judged,
    p_values,
    scramble_count,
    scrambles,
)
from mechfourier.fourier.hidden.waves import named
from mechfourier.plots import charts

_MOST_MODULI = 100
_FEWEST_OF_A_RESIDUE = 5


class Probes(Result):
    """Cohen's `kappa` of a linear probe for the operand modulo T, on held-out numbers, by `layer` and `modulus`.

    `token_kappa` is the same from the prompt's tokens alone, and `control_kappa` for the numbers in a scrambled order.
    """

    title = "Probes modulo T"
    glossary: ClassVar = {
        **GLOSSARY,
        "kappa": ("number", "Cohen's kappa of a linear probe on held-out numbers: 0 by chance, 1 if always right."),
        "token_kappa": ("number", "The kappa of a probe on the prompt's one-hot tokens, with no model."),
        "control_kappa": ("number", "The mean kappa for the numbers in a scrambled order."),
        "control_kappa_max": ("number", "The largest kappa of any scrambled order."),
    }

    def summary(self) -> str:
        best = self.overview()
        read = [f"{r.modulus} (κ = {r.kappa:.2f} in layer {r.layer})" for r in best[best["readable"]].itertuples()]
        sentences = [f"A probe reads unseen numbers modulo {', '.join(read)}."] if read else []
        for reason, own in failures(best, "kappa", self.provenance):
            sentences.append(f"Modulo {named(own['modulus'])}, the number {reason}.")
        if read:
            sentences.append("A probe does not show that the model uses a remainder.")
        return " ".join(sentences)

    def overview(self) -> pd.DataFrame:
        """Each modulus in its best layer."""
        return best_rows(self.table, "modulus", "kappa").drop(columns=["gain", "gain_low", "gain_high"])

    def figure(self) -> Figure:
        real = self.table.assign(probe=self.table["modulus"].map("modulo {}".format))
        control = self.table.groupby("layer", as_index=False).agg(kappa=("control_kappa", "mean"))
        table = pd.concat([real, control.assign(probe="scrambled order")])
        labels = {"kappa": "Cohen's κ"}
        return charts.chart("line", table, "layer", "kappa", color="probe", labels=labels, title=self.title)


def probe_residues(
    model: Any,
    *,
    moduli: Sequence[int] = (2, 3, 5, 10),
    template: str = TEMPLATE,
    values: range = VALUES,
    layers: Indices | None = None,
    controls: int | None = None,
    seed: int = 0,
) -> Probes:
    """Whether a ridge classifier can read the operand modulo T from the residual, on numbers that it has not seen.

    It must do far better than a probe on the prompt's own tokens, and better than for the numbers in a scrambled order.

    Args:
        model: A TransformerLens decoder.
        moduli: The values of T.
        template: A prompt with `{a}`. The residual is read at its last token.
        values: The numbers that `{a}` takes.
        layers: The layers to read. By default, all.
        controls: How many scrambled orders of the numbers the real one is ranked among. By default, 19.
        seed: Fixes the folds and the scrambled orders.
    """
    study, controls = operand_study(model, template, values, seed), scramble_count(controls)
    for modulus in (moduli := bounded("moduli", moduli, _MOST_MODULI, least=2)):
        if (needed := modulus * _FEWEST_OF_A_RESIDUE) > len(values):
            raise InputError(f"Modulo {modulus} needs {needed} values, so that every residue comes several times.")
    generator = torch.Generator().manual_seed(seed)
    folds, numbers = Folds.of(values, generator).rows, torch.tensor(values)[scrambles(len(values), controls, generator)]
    by_tokens = list(Tokens(study.token_ids).fits(folds))
    rivals = [max((_Guesses(fit, numbers[0] % m) for fit in by_tokens), key=lambda own: own.kappa) for m in moduli]
    rows, kappas = [], []
    for layer, states in last_states(study, layers).items():
        # Each dimension is scaled to the same variance, and the penalty is a tenth of their number.
        scaled = states / states.std(0).clamp(min=1e-4 * states.std())
        fit = Ridge(scaled).without(folds, 0.1 * states.shape[1] / len(values))
        for modulus, rival in zip(moduli, rivals, strict=True):
            guesses = [_Guesses(fit, order % modulus) for order in numbers]
            rows.append({"layer": layer, "modulus": modulus, **guesses[0].columns(rival)})
            kappas.append([own.kappa for own in guesses])
    scrambled = pd.DataFrame(kappas).iloc[:, 1:]
    table = pd.DataFrame(rows).assign(
        control_kappa=scrambled.mean(axis=1),
        control_kappa_max=scrambled.max(axis=1),
        p_value=p_values(torch.tensor(kappas, dtype=torch.float64).T),
    )
    made = study.provenance(template=template, values=values, controls=controls)
    return Probes(table=judged(table, "kappa"), provenance=made)


class _Guesses:
    """A ridge classifier's held-out guesses: which are `hits`, and how many would be by `chance`."""

    def __init__(self, fit: HeldOut, labels: Int[Tensor, " row"]) -> None:
        classes = one_hot(labels).double()
        guesses = (classes - fit.misses(classes)).argmax(1)
        self.hits: Float[Tensor, " row"] = (guesses == labels).double()
        self.chance = float(classes.mean(0)[guesses].mean())
        self.kappa = (float(self.hits.mean()) - self.chance) / (1 - self.chance)

    def columns(self, rival: "_Guesses") -> dict[str, float]:
        ones, token_kappa = torch.ones_like(self.hits), max(rival.kappa, 0.0)
        kappa = ((rate - self.chance) / (1 - self.chance) for rate in rate_interval(self.hits, ones))
        change, *ends = paired_rate_interval(self.hits - rival.hits, ones)
        gain = (self.kappa - token_kappa + (end - change) / (1 - self.chance) for end in (change, *ends))
        return {**interval_columns("kappa", *kappa), "token_kappa": token_kappa, **interval_columns("gain", *gain)}
