"""A number as the model holds it while reading, for any tokenizer: its spectrum, and probes for its residues."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices, as_indices
from mechfourier.core.errors import InputError, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import proportion_interval
from mechfourier.data.tasks import check_template
from mechfourier.data.tokenizing import bos_id
from mechfourier.engine.legacy import over_prompts
from mechfourier.engine.prompts import PromptBatch
from mechfourier.engine.tally import Tally
from mechfourier.fourier.spectra import Spectra, background_fields
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import charts, spectra

TEMPLATE = "Calculate {a}"
VALUES = range(300)
_MOST_VALUES = 10_000
_FOLDS = 5


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class OperandSpectrum(Spectra):
    """The residual's spectrum over an operand's value, by `layer`, tested against its own smooth background."""

    title = "Hidden state over an operand"
    keys = ("site", "layer")

    def summary(self) -> str:
        return f"Over {self.cycle} values in {self.provenance['template']!r}. {self._peak_sentence()}"

    def figure(self) -> Figure:
        title = f"{self.provenance['model']}: hidden state over the operand, by period"
        return spectra.spectrum_map(self.table, self.peaks(), value="excess", title=title)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Probes(Result):
    """Cohen's `kappa` of a linear probe for the operand modulo T, on held-out numbers, by `layer` and `modulus`.

    `control_kappa` is the same with the residues shuffled among the numbers.
    """

    title = "Probes modulo T"

    def summary(self) -> str:
        best = ", ".join(
            f"{row.kappa:.2f} modulo {row.modulus} (layer {row.layer})" for row in self.overview().itertuples()
        )
        shuffled = self.table["control_kappa"].max()
        return f"Best κ on held-out numbers: {best}. With shuffled residues, at most {shuffled:.2f}."

    def overview(self) -> pd.DataFrame:
        """Each modulus in its best layer."""
        return self.table.loc[self.table.groupby("modulus")["kappa"].idxmax()]

    def figure(self) -> Figure:
        control = (
            self.table.groupby("layer", as_index=False)["control_kappa"]
            .mean()
            .rename(columns={"control_kappa": "kappa"})
        )
        table = pd.concat(
            [
                self.table.assign(probe=self.table["modulus"].map("modulo {}".format)),
                control.assign(probe="random residues"),
            ]
        )
        return charts.chart(
            "line", table, "layer", "kappa", color="probe", labels={"kappa": "Cohen's κ"}, title=self.title
        )


def sweep_prompts(backend: Backend, template: str, values: range) -> list[list[int]]:
    backend.require_head("Sweeping an operand", "causal")
    check_template(template, "a")
    if not isinstance(values, range) or values.step != 1 or not 20 <= len(values) <= _MOST_VALUES:
        raise InputError(f"values={values!r} must be a range in steps of 1, of 20 to {_MOST_VALUES:,} numbers.")
    opening = [bos_id(backend.tokenizer)] if backend.model.cfg.default_prepend_bos else []
    texts = [template.format(a=value) for value in values]
    prompts = [opening + ids for ids in backend.tokenizer(texts, add_special_tokens=False)["input_ids"]]
    if (longest := max(map(len, prompts))) > backend.context:
        raise InputError(f"The template takes {longest} tokens, but the model's context holds {backend.context}.")
    return prompts


def last_states(
    backend: Backend, prompts: list[list[int]], layers: Sequence[int]
) -> Float[Tensor, "layer value d_model"]:
    points = backend.points(["resid"], layers)

    def work(batch: PromptBatch) -> Tally:
        return Tally(rows={"states": batch.run(points=points, logits=False).stacked(points)})

    return over_prompts(backend, prompts, work, "Operand sweep").rows["states"].transpose(0, 1)


def operand_spectrum(
    model: Any, *, template: str = TEMPLATE, values: range = VALUES, layers: Indices | None = None
) -> OperandSpectrum:
    """Sweep `{a}` over `values`, and take the spectrum of each layer's residual at the prompt's last token.

    End the template with `{a}` to read the number itself (its last token, if it has several).
    """
    backend = backend_of(model)
    chosen = backend.layers(layers)
    states = last_states(backend, sweep_prompts(backend, template, values), chosen)
    return OperandSpectrum(
        **background_fields(pd.DataFrame({"site": "resid", "layer": chosen}), list(states)),
        provenance=provenance(**model_facts(backend), template=template, values=values),
    )


def probe_residues(
    model: Any,
    *,
    moduli: Sequence[int] = (2, 3, 5, 10),
    template: str = TEMPLATE,
    values: range = VALUES,
    layers: Indices | None = None,
    seed: int = 0,
) -> Probes:
    """Whether a ridge classifier can read the operand modulo T from the residual, by five-fold cross-validation.

    A peak at period T does not prove that it can. `template` and `values` are as in `operand_spectrum`.
    """
    backend = backend_of(model)
    prompts, chosen = sweep_prompts(backend, template, values), backend.layers(layers)
    moduli = as_indices("moduli", moduli)
    for modulus in moduli or [0]:
        check_count("moduli", modulus, 2)
        if modulus * _FOLDS > len(values):
            raise InputError(f"Modulo {modulus} needs {modulus * _FOLDS} values, so that each fold has every residue.")
    rng, rows = np.random.default_rng(seed), []
    for layer, states in zip(chosen, last_states(backend, prompts, chosen), strict=True):
        for modulus in moduli:
            residues = np.array(values) % modulus
            kappa, low, high = _held_out_kappa(states, residues, seed)
            control = _held_out_kappa(states, rng.permutation(residues), seed)[0]
            rows.append(
                {
                    "layer": layer,
                    "modulus": modulus,
                    "kappa": kappa,
                    "kappa_low": low,
                    "kappa_high": high,
                    "control_kappa": control,
                }
            )
    return Probes(
        table=pd.DataFrame(rows),
        provenance=provenance(**model_facts(backend), template=template, values=values, seed=seed),
    )


def _held_out_kappa(states: torch.Tensor, labels: np.ndarray, seed: int) -> tuple[float, float, float]:
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import StratifiedKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), RidgeClassifier(alpha=0.1 * states.shape[1]))
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=seed)
    guesses = cross_val_predict(probe, states.double().numpy(), labels, cv=folds)
    chance = float(np.bincount(labels) @ np.bincount(guesses, minlength=labels.max() + 1)) / len(labels) ** 2
    hits = int((guesses == labels).sum())
    kappa, low, high = (
        (rate - chance) / (1 - chance) for rate in (hits / len(labels), *proportion_interval(hits, len(labels)))
    )
    return kappa, low, high
