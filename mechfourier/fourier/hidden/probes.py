"""Linear probes for a number's residues."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from mechfourier.core.edit import Indices, as_indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import interval_columns, p_value, proportion_interval
from mechfourier.evaluation.verdicts import verdict
from mechfourier.fourier.hidden.operands import TEMPLATE, VALUES, last_digit_notes, last_states, sweep_prompts
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import charts

_FOLDS = 5
_MOST_MODULI = 100
_MOST_OUTPUTS = 4096  # How many classes' scores are fitted at once.

Folds = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Probes(Result):
    """Cohen's `kappa` of a linear probe for the operand modulo T, on held-out numbers, by `layer` and `modulus`.

    `control_kappa` is the same with the residues shuffled among the numbers, as the mean of the draws. `p_value` ranks
    the probe among each draw's best layer, so it allows for picking a layer.
    """

    title = "Probes modulo T"
    glossary: ClassVar = {
        "kappa": ("number", "Cohen's kappa of a linear probe on held-out numbers: 0 by chance, 1 if always right."),
        "control_kappa": ("number", "The kappa with the remainders shuffled among the numbers."),
        "control_kappa_max": ("number", "The largest kappa of any shuffle."),
    }

    def summary(self) -> str:
        best = self.overview()
        scores = ", ".join(f"{row.kappa:.2f} modulo {row.modulus} (layer {row.layer})" for row in best.itertuples())
        if "p_value" in best:
            p_values = {f"modulo {row.modulus}": row.p_value for row in best.itertuples()}
            controls = verdict(p_values, beats="shuffled residues")
        else:
            controls = f"With shuffled residues, at most {self.table['control_kappa'].max():.2f}."
        return f"Best κ on held-out numbers: {scores}. {controls} A probe does not show that the model uses a residue."

    def overview(self) -> pd.DataFrame:
        """Each modulus in its best layer."""
        return self.table.loc[self.table.groupby("modulus")["kappa"].idxmax()]

    def figure(self) -> Figure:
        real = self.table.assign(probe=self.table["modulus"].map("modulo {}".format))
        control = self.table.groupby("layer", as_index=False).agg(kappa=("control_kappa", "mean"))
        table = pd.concat([real, control.assign(probe="random residues")])
        labels = {"kappa": "Cohen's κ"}
        return charts.chart("line", table, "layer", "kappa", color="probe", labels=labels, title=self.title)


def probe_residues(
    model: Any,
    *,
    moduli: Sequence[int] = (2, 3, 5, 10),
    template: str = TEMPLATE,
    values: range = VALUES,
    layers: Indices | None = None,
    controls: int = DRAWS,
    seed: int = 0,
) -> Probes:
    """Whether a ridge classifier can read the operand modulo T from the residual, by five-fold cross-validation.

    A peak at period T does not prove that it can.

    Args:
        model: A TransformerLens decoder.
        moduli: The values of T.
        template: A prompt with `{a}`. The residual is read at its last token.
        values: The numbers that `{a}` takes.
        layers: The layers to read. By default, all.
        controls: How many times the residues are shuffled.
        seed: Fixes the folds and the shuffles.
    """
    backend, draws = backend_of(model), Draws(controls, seed)
    prompts, chosen = sweep_prompts(backend, template, values), backend.layers(layers)
    moduli = as_indices("moduli", moduli)
    if not 1 <= len(moduli) <= _MOST_MODULI:
        raise InputError(f"moduli= must list from 1 to {_MOST_MODULI} moduli.")
    for modulus in moduli:
        check_count("moduli", modulus, 2)
        if modulus * _FOLDS > len(values):
            raise InputError(f"Modulo {modulus} needs {modulus * _FOLDS} values, so that each fold has every residue.")
    states = last_states(backend, prompts, chosen).double().numpy()
    by_modulus = {modulus: _probe(states, np.array(values) % modulus, draws) for modulus in moduli}
    rows = [
        {"layer": layer, "modulus": modulus, **by_modulus[modulus][place]}
        for place, layer in enumerate(chosen)
        for modulus in moduli
    ]
    made = provenance(**model_facts(backend), template=template, values=values, controls=controls, seed=seed)
    return Probes(table=pd.DataFrame(rows), provenance=made, notes=last_digit_notes(backend, template))


def _probe(states: np.ndarray, residues: np.ndarray, draws: Draws) -> list[dict[str, float]]:
    """The columns of one modulus, for each layer of `states`."""
    from sklearn.model_selection import StratifiedKFold

    folds = list(StratifiedKFold(_FOLDS, shuffle=True, random_state=draws.seed % 2**32).split(residues, residues))
    rng, labellings = np.random.default_rng(draws.seed), np.tile(residues, (1 + draws.count, 1))
    for _, held_out in folds:  # Within each fold, so that the shuffles are stratified as the residues are.
        labellings[1:, held_out] = rng.permuted(labellings[1:, held_out], axis=1)
    step = max(1, _MOST_OUTPUTS // (residues.max() + 1))
    groups = np.split(labellings, range(step, len(labellings), step))
    guesses = [np.concatenate([_guesses(own, group, folds) for group in groups]) for own in states]
    shuffled = np.array([[_kappa(*pair) for pair in zip(labellings[1:], own[1:], strict=True)] for own in guesses])
    rows = []
    for own, controls in zip(guesses, map(pd.Series, shuffled), strict=True):
        chance, hits = _chance(residues, own[0]), int((own[0] == residues).sum())
        rates = (hits / len(residues), *proportion_interval(hits, len(residues)))
        row = interval_columns("kappa", *((rate - chance) / (1 - chance) for rate in rates))
        row |= {"control_kappa": controls.mean(), "control_kappa_max": controls.max()}
        rows.append(row | {"p_value": p_value(row["kappa"], shuffled.max(0))})
    return rows


def _guesses(states: np.ndarray, labellings: np.ndarray, folds: Folds) -> np.ndarray:
    """A ridge classifier's held-out guesses, [labelling, number]. One regression serves every labelling."""
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    one_hot = np.eye(labellings.max() + 1)[labellings.T]
    probe = make_pipeline(StandardScaler(), Ridge(alpha=0.1 * states.shape[1]))
    scores = cross_val_predict(probe, states, one_hot.reshape(len(states), -1), cv=folds)
    return scores.reshape(one_hot.shape).argmax(-1).T


def _chance(labels: np.ndarray, guesses: np.ndarray) -> float:
    return float(np.bincount(labels) @ np.bincount(guesses, minlength=labels.max() + 1)) / len(labels) ** 2


def _kappa(labels: np.ndarray, guesses: np.ndarray) -> float:
    chance = _chance(labels, guesses)
    return (float((labels == guesses).mean()) - chance) / (1 - chance)
