"""Numbers as a helix (Kantamneni and Tegmark 2025): fitting one, and running the model on the fit."""

import math
import random
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import kl_div

from mechfourier.core.edit import Condition, Edit, Indices, Owners, Point
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result, provenance
from mechfourier.core.stats import LEVEL, p_value, ratio_columns, ratio_interval
from mechfourier.engine.prompts import PromptBatch, Prompts
from mechfourier.engine.tally import Tally
from mechfourier.fourier.hidden.operands import VALUES, last_states, sweep_prompts
from mechfourier.fourier.hidden.reading import HeldOut, Tokens
from mechfourier.fourier.hidden.waves import Waves, as_periods, centred, writer_of
from mechfourier.interventions.controls import DRAWS, Draws
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import charts

_LEADING_COMPONENTS = 100
_UNPATCHED = "unpatched"
_CONTROLS = {"periods": "helices of random periods", "scrambled": "helices of the numbers in a scrambled order"}

Patches = Mapping[Any, tuple[int, Tensor]]
"""By name, a layer and the state to put there for each held-out number."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HelixFit(Result):
    """For each `layer` and `fit`, on held-out numbers: the variance explained (`r2`), and the effect of patching it in.

    `recovered` is the share of the divergence between two numbers' outputs that patching undoes: 1 is all of it.
    `agreement` is how often the top token becomes that of the number patched in.

    Attributes:
        draws: What the helix, the fit from the tokens and each draw of its controls recover on half the held-out
            numbers, in the layer that the other half chose.
        beats_tokens: Whether the helix there explains more of the state than the fit from the tokens, and also recovers
            more, by a paired interval.
    """

    title = "Helix"
    glossary: ClassVar = {
        "fit": ("label", "What is patched in: the helix, a baseline, or the true state."),
        "r2": ("number", "The share of variance explained on held-out numbers. Below 0, the mean does better."),
        "recovered": ("share", "How much of the divergence between two numbers' outputs the patch undoes."),
        "agreement": ("share", "How often the top token becomes that of the number patched in."),
    }

    draws: pd.DataFrame = field(default_factory=pd.DataFrame)
    beats_tokens: bool | None = None

    def summary(self) -> str:
        best = self.overview()
        recovered = best.set_index("fit")["recovered"]
        fits = ", ".join(f"{name} {share:.0%}" for name, share in recovered.items())
        sentences = [f"In layer {best['layer'].iloc[0]}, where the helix does best, patching recovers: {fits}."]
        if recovered["helix"] <= recovered["PCA"]:
            sentences.append("The helix does no better than a PCA of its size.")
        if len(self.draws):
            sentences.append(self._verdict())
        return " ".join(sentences)

    def _verdict(self) -> str:
        recovered = self.draws.groupby("control")["recovered"].agg(list)
        drawn = {name: recovered[name] for name in _CONTROLS if name in recovered}
        beaten = {_CONTROLS[name]: p_value(recovered["real"][0], own) <= LEVEL for name, own in drawn.items()}
        if self.beats_tokens is not None:
            beaten["a fit from the number's own tokens"] = self.beats_tokens
        opening = f"On fresh numbers, the helix in layer {self.draws['layer'].iloc[0]}"
        if failed := [name for name, held in beaten.items() if not held]:
            return f"{opening} is no finding: it does not beat {' or '.join(failed)}."
        return f"{opening} beats {', and '.join(beaten)}."

    def overview(self) -> pd.DataFrame:
        """The layer in which the helix recovers most."""
        helix = self.table[self.table["fit"] == "helix"]
        return self.table[self.table["layer"] == helix["layer"][helix["recovered"].idxmax()]]

    def figure(self) -> Figure:
        labels = {"recovered": "divergence recovered"}
        title = f"Patching a fit of the number into {self.provenance['model']}"
        return charts.chart(
            "line", self.table, "layer", "recovered", color="fit", labels=labels, percent=True, title=title
        )


def helix_features(values: Float[Tensor, " value"], periods: Sequence[float]) -> Float[Tensor, "value feature"]:
    """`[a, cos(2πa/T), sin(2πa/T), ...]`, without the sine of period 2, which is zero on whole numbers."""
    return torch.cat([values[:, None] / values.abs().max(), Waves(tuple(periods))(values)], dim=1)


class _Predictor:
    """Predicts one layer's held-out states, within the leading principal components of the known ones."""

    def __init__(self, states: Float[Tensor, "value d_model"], known: list[int], held_out: list[int]) -> None:
        self._known, self._held_out = known, held_out
        self.actual, self._mean = states[held_out], states[known].mean(0)
        self._axes = torch.linalg.svd(centred(states[known]), full_matrices=False).Vh[:_LEADING_COMPONENTS]
        self._scores = (states - self._mean) @ self._axes.T

    def from_features(self, features: Float[Tensor, "value feature"]) -> Tensor:
        known = features[self._known]
        writer = writer_of(known, self._scores[self._known].T @ centred(known))
        return self._mean + (features[self._held_out] - known.mean(0)) @ writer @ self._axes

    def from_tokens(self, fits: Sequence[HeldOut]) -> Tensor:
        """The best of some fits on the tokens."""
        scores = [(self._scores - fit.misses(self._scores))[self._held_out] for fit in fits]
        return max((self._mean + own @ self._axes for own in scores), key=self.r2)

    def from_components(self, count: int) -> Tensor:
        return self._mean + self._scores[self._held_out, :count] @ self._axes[:count]

    def r2(self, fit: Tensor) -> float:
        return 1 - float((fit - self.actual).square().sum() / (self.actual - self._mean).square().sum())


def fit_helix(
    model: Any,
    *,
    template: str = "The number after {a} is",
    values: range = VALUES,
    periods: Sequence[float] = (2, 5, 10, 100),
    layers: Indices | None = None,
    controls: int = DRAWS,
    seed: int = 0,
) -> HelixFit:
    """Fit a helix to the residual at a number, and patch it into runs on other numbers.

    A fifth of the values are held out of the fit and used for the patching. The helix is compared with the true
    state, and with a PCA of the same size. To be a finding it must beat a linear fit from the number's own tokens,
    helices of random periods, and its own periods over the numbers in a scrambled order.

    Args:
        model: A TransformerLens decoder.
        template: A prompt that goes on after `{a}`. A number of several tokens is patched at its last.
        values: The numbers that `{a}` takes.
        periods: The helix's periods.
        layers: The layers to fit and patch in. By default, up to six spread over the model, before its last.
        controls: How many helices of each random kind the real one is ranked among, in its best layer.
        seed: Fixes the held-out numbers, their partners and the controls.
    """
    backend, periods, draws = backend_of(model), as_periods(periods), Draws(controls, seed)
    prompts = sweep_prompts(backend, template, values)
    openings = sweep_prompts(backend, template[: template.find("}", template.rfind("{a")) + 1], values)
    position = _number_position(template, prompts, openings)
    if layers is None:
        layers = np.linspace(0, max(backend.n_layers - 2, 0), 6).round().astype(int)
    chosen, rng = backend.layers(layers), random.Random(seed)

    order = rng.sample(range(len(values)), len(values))
    held_out, known = order[: len(order) // 5], order[len(order) // 5 :]
    # A partner of as many tokens, so that only the number differs and not its position.
    alike = [[row for row in known if len(prompts[row]) == len(prompts[own])] or known for own in held_out]
    partners = [rng.choice(rows) for rows in alike]
    numbers = torch.tensor(values, dtype=torch.float64)
    helix = helix_features(numbers, periods)

    def random_helix() -> Tensor:
        drawn = [math.exp(rng.uniform(math.log(2), math.log(max(periods) + 1))) for _ in periods]
        return helix_features(numbers, drawn)[:, : helix.shape[1]]

    unrelated, states = random_helix(), last_states(backend, openings, chosen).double()
    predictors = {layer: _Predictor(own, known, held_out) for layer, own in zip(chosen, states, strict=True)}
    patches, by_tokens = {}, list(Tokens(openings).fits([torch.tensor(held_out)]))
    for layer, predictor in predictors.items():
        patches[layer, "helix"] = layer, predictor.from_features(helix)
        patches[layer, "random periods"] = layer, predictor.from_features(unrelated)
        patches[layer, "tokens"] = layer, predictor.from_tokens(by_tokens)
        patches[layer, "PCA"] = layer, predictor.from_components(helix.shape[1])
        patches[layer, "true state"] = layer, predictor.actual

    patcher = _Patcher(backend, [prompts[row] for row in held_out], [prompts[row] for row in partners], position)
    divergence, agrees = patcher.run(patches, range(len(held_out)))
    gap = divergence[_UNPATCHED]
    if not gap.mean() > 1e-7:
        raise InputError(f"The output after {template!r} does not depend on the number, so patching can show nothing.")
    rows = []
    for (layer, name), (_, fit) in patches.items():
        row = {"layer": layer, "fit": name, "r2": predictors[layer].r2(fit)}
        row |= ratio_columns("recovered", gap - divergence[layer, name], gap)
        rows.append(row | {"agreement": float(agrees[layer, name].mean())})

    best = min(chosen, key=lambda layer: float(divergence[layer, "helix"][::2].sum()))
    rivals = {("periods", number): random_helix() for number in range(draws.count)}
    rivals |= {("scrambled", number): helix[rng.sample(order, len(order))] for number in range(draws.count)}
    fits = {("real", 0): patches[best, "helix"][1], ("tokens", 0): patches[best, "tokens"][1]}
    fits |= {name: predictors[best].from_features(features) for name, features in rivals.items()}
    made = provenance(
        **model_facts(backend),
        template=template,
        values=values,
        periods=periods,
        held_out=len(held_out),
        controls=controls,
        seed=seed,
        unpatched_agreement=float(agrees[_UNPATCHED].mean()),
    )
    ranked, beats_tokens = _rank(patcher, best, fits) if controls else (pd.DataFrame(), None)
    beats_tokens = beats_tokens and predictors[best].r2(fits["real", 0]) > predictors[best].r2(fits["tokens", 0])
    return HelixFit(table=pd.DataFrame(rows), draws=ranked, beats_tokens=beats_tokens, provenance=made)


def _number_position(template: str, prompts: list[list[int]], openings: list[list[int]]) -> int:
    """Where the number's last token stands, counting from the end of every prompt."""
    pairs = list(zip(prompts, openings, strict=True))
    following = {len(whole) - len(start) for whole, start in pairs}
    if len(following) > 1 or 0 in following or any(whole[: len(start)] != start for whole, start in pairs):
        raise InputError(
            f"The template {template!r} must go on after {{a}}, with tokens of its own. Try adding a space."
        )
    return -1 - following.pop()


class _Patcher:
    """Runs each held-out number's partner with a state patched in, and compares the output with the number's own."""

    def __init__(self, backend: Backend, own: list[list[int]], partners: list[list[int]], position: int) -> None:
        def log_probabilities(batch: PromptBatch) -> Tally:
            return Tally(rows={"own": batch.run().logits.log_softmax(-1)})

        self._wanted = Prompts(backend, own).total(log_probabilities, "Helix").rows["own"]
        self._partners, self._position = Prompts(backend, partners), position

    def run(self, patches: Patches, rows: Sequence[int]) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
        """By name and for each of these rows: the divergence from its own output, and whether the top tokens agree."""
        conditions: dict[Hashable, Condition] = {_UNPATCHED: ()}
        conditions |= {name: [self._edit(*patch)] for name, patch in patches.items()}
        partners, own = self._partners.take(rows), self._wanted[list(rows)]

        def work(batch: PromptBatch) -> Tally:
            tally, wanted = Tally(), own[batch.rows]
            for name, reading in batch.run_each(conditions):
                got = reading.logits.log_softmax(-1).cpu()
                tally.rows[name, "divergence"] = kl_div(got, wanted, log_target=True, reduction="none").sum(-1)
                tally.rows[name, "agrees"] = got.argmax(-1) == wanted.argmax(-1)
            return tally

        found = partners.total(work, "Patching the helix", conditions=conditions.values()).rows
        divergence = {name: found[name, "divergence"].double() for name in conditions}
        return divergence, {name: found[name, "agrees"].double() for name in conditions}

    def _edit(self, layer: int, states: Tensor) -> Edit:
        def put(x: Tensor, _point: Point, owners: Owners) -> Tensor:
            return states[owners.examples.cpu()].to(x)

        return Edit((Point("resid", layer),), put, (self._position,), "a fit of the number", examples=len(states))


def _rank(patcher: _Patcher, layer: int, fits: dict[tuple[str, int], Tensor]) -> tuple[pd.DataFrame, bool]:
    """What each fit recovers on the odd held-out numbers, since the even ones chose the layer; and `beats_tokens`."""
    odd = range(1, len(fits["real", 0]), 2)
    divergence, _ = patcher.run({name: (layer, fit) for name, fit in fits.items()}, odd)
    gap = divergence[_UNPATCHED]
    rows = [(layer, *name, float(1 - divergence[name].sum() / gap.sum())) for name in fits]
    _, least_gain, _ = ratio_interval(divergence["tokens", 0] - divergence["real", 0], gap)
    return pd.DataFrame(rows, columns=["layer", "control", "draw", "recovered"]), least_gain > 0
