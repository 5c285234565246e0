"""Numbers as a helix (Kantamneni and Tegmark 2025): fitting one, and running the model on the fit."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import kl_div

from mechfourier.core.edit import Edit, Indices, Owners, Point
from mechfourier.core.errors import InputError
from mechfourier.core.result import Result
from mechfourier.core.stats import ratio_columns
from mechfourier.core.verdicts import FOUND, NOT_FOUND, UNTESTED, check_controls
from mechfourier.data import Problems
from mechfourier.fourier.hidden.operands import VALUES, last_states, operand_study
from mechfourier.fourier.hidden.reading import SCRAMBLES, HeldOut, Tokens, scrambles
from mechfourier.fourier.hidden.waves import Waves, as_periods, centred, writer_of
from mechfourier.plots import charts
from mechfourier.study import INTACT, Draws, Study, Tally, Trial

_LEADING_COMPONENTS = 100
_FINDINGS = {FOUND: "beats", NOT_FOUND: "is no finding: it does not beat all of"}
_RIVALS = "a fit from the number's own tokens, random periods, and the numbers in a scrambled order"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HelixFit(Result):
    """For each `layer` and `fit`, on held-out numbers: the variance explained (`r2`), and the effect of patching it in.

    `recovered` is the share of the divergence between two numbers' outputs that patching undoes: 1 is all of it.
    `agreement` is how often the top token becomes that of the number patched in.

    Attributes:
        verdict: "found" if the helix explains more of the state than a fit from the tokens and than any scrambled order
            of the numbers, and recovers more than that fit and than helices of random periods. Half the held-out
            numbers choose a layer, and the others test it.
        draws: What the helix and each draw of random periods recover there.
    """

    title = "Helix"
    glossary: ClassVar = {
        "fit": ("label", "What is patched in: the helix, a baseline, or the true state."),
        "r2": ("number", "The share of variance explained on held-out numbers. Below 0, the mean does better."),
        "recovered": ("share", "How much of the divergence between two numbers' outputs the patch undoes."),
        "agreement": ("share", "How often the top token becomes that of the number patched in."),
    }

    verdict: str = UNTESTED
    draws: pd.DataFrame = field(default_factory=pd.DataFrame)

    def summary(self) -> str:
        best = self.overview()
        recovered = best.set_index("fit")["recovered"]
        sentences = [
            f"In layer {best['layer'].iloc[0]}, patching in the helix recovers {recovered['helix']:z.0%} of a number's "
            f"effect, against {recovered['PCA']:z.0%} for a PCA of its size and {recovered['true state']:z.0%} for "
            "the true state."
        ]
        if self.verdict != UNTESTED:
            finding = _FINDINGS.get(self.verdict, "may beat")
            sentences.append(f"On fresh numbers, the helix in layer {self.provenance['layer']} {finding} {_RIVALS}.")
        return " ".join(sentences)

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
    controls: int | None = None,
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
        controls: How many helices of random periods the real one is ranked among, in its best layer. By default they
            come in rounds.
        seed: Fixes the held-out numbers, their partners and the controls.
    """
    study, periods = operand_study(model, template, values, seed), as_periods(periods)
    openings = operand_study(model, template[: template.find("}", template.rfind("{a")) + 1], values)
    position = _number_position(template, study.token_ids, openings.token_ids)
    check_controls(controls)
    if layers is None:
        layers = np.linspace(0, max(study.parts.n_layers - 2, 0), 6).round().astype(int)
    held_out, known = (part.examples for part in study.split(share=0.2))
    partners, observe = _partners(study, held_out, known)
    numbers = torch.tensor(values, dtype=torch.float64)
    helix = helix_features(numbers, periods)

    def random_helix(generator: torch.Generator) -> Tensor:
        drawn = torch.empty(len(periods)).uniform_(math.log(2), math.log(max(periods) + 1), generator=generator)
        return helix_features(numbers, drawn.exp().tolist())[:, : helix.shape[1]]

    def patch(layer: int, states: Tensor) -> Edit:
        def put(x: Tensor, _point: Point, owners: Owners) -> Tensor:
            return states[owners.examples.cpu()].to(x)

        return Edit((Point("resid", layer),), put, (position,), "a fit of the number", examples=len(states))

    predictors = {layer: _Predictor(x.double(), known, held_out) for layer, x in last_states(openings, layers).items()}
    fits, tokens = {}, Tokens(openings.token_ids)
    by_tokens = list(tokens.fits([torch.tensor(held_out)]))
    for layer, predictor in predictors.items():
        fits[layer, "helix"] = predictor.from_features(helix)
        fits[layer, "random periods"] = predictor.from_features(random_helix(torch.Generator().manual_seed(seed)))
        if tokens.are_shared:  # Numbers that are single tokens say nothing of each other.
            fits[layer, "tokens"] = predictor.from_tokens(by_tokens)
        fits[layer, "PCA"] = predictor.from_components(helix.shape[1])
        fits[layer, "true state"] = predictor.actual
    patches = {name: patch(name[0], fit) for name, fit in fits.items()}
    scores = partners.weigh(patches, observe=observe, controls=0, label="Patching the helix").scores
    if not (gap := scores[INTACT]["divergence"]).mean() > 1e-7:
        raise InputError(f"The output after {template!r} does not depend on the number, so patching can show nothing.")
    table = pd.DataFrame(
        {"layer": name[0], "fit": name[1], "r2": predictors[name[0]].r2(fits[name])}
        | ratio_columns("recovered", gap - scores[name]["divergence"], gap)
        | {"agreement": float(scores[name]["agrees"].mean())}
        for name in fits
    )

    choosing, testing = partners.split(share=0.5, by=range(len(partners)))
    best = min(predictors, key=lambda layer: float(scores[layer, "helix"]["divergence"][choosing.examples].sum()))
    facts = {"held_out": len(held_out), "layer": best, "unpatched_agreement": float(scores[INTACT]["agrees"].mean())}
    made = study.provenance(template=template, values=values, periods=periods, controls=controls, **facts)
    predictor, orders = predictors[best], scrambles(len(helix), SCRAMBLES, torch.Generator().manual_seed(seed))
    own, *scrambled = (predictor.r2(predictor.from_features(helix[order])) for order in orders)
    if controls == 0 or not own > max(*scrambled, predictor.r2(from_tokens := predictor.from_tokens(by_tokens))):
        return HelixFit(table=table, verdict=UNTESTED if controls == 0 else NOT_FOUND, provenance=made)

    def rivals(draws: Draws) -> dict[str, list[Edit]]:
        return {"periods": [patch(best, predictor.from_features(x)) for x in draws.each("periods", random_helix)]}

    trials = {"helix": Trial(patches[best, "helix"], rivals), "tokens": Trial(patch(best, from_tokens), controls=False)}
    aim: dict[str, Any] = {"measure": "divergence", "direction": "fall", "baseline": "tokens", "control_examples": None}
    evidence = testing.weigh(trials, observe=observe, controls=controls, label="Controls", **aim)
    draws = evidence.draws().reindex(columns=["control", "draw", "divergence"])
    draws = draws.assign(layer=best, recovered=1 - draws.pop("divergence") / float(gap[testing.examples].mean()))
    return HelixFit(table=table, verdict=evidence.verdicts()["helix"], draws=draws, provenance=made)


def _number_position(template: str, prompts: Sequence[Sequence[int]], openings: Sequence[Sequence[int]]) -> int:
    """Where the number's last token stands, counting from the end of every prompt."""
    pairs = list(zip(prompts, openings, strict=True))
    following = {len(whole) - len(start) for whole, start in pairs}
    if len(following) > 1 or 0 in following or any(whole[: len(start)] != start for whole, start in pairs):
        raise InputError(
            f"The template {template!r} must go on after {{a}}, with tokens of its own. Try adding a space."
        )
    return -1 - following.pop()


def _partners(study: Study, held_out: list[int], known: list[int]) -> tuple[Study, dict[str, Any]]:
    """For each held-out number, a known one to patch it into; and the measures of how near the output comes to its own.

    A partner has as many tokens, so that only the number differs and not its position.
    """
    prompts, rng = study.token_ids, random.Random(study.seed)
    partners = [rng.choice([k for k in known if len(prompts[k]) == len(prompts[row])] or known) for row in held_out]
    read = study.take(dict.fromkeys(held_out + partners))
    logits = read.total(lambda batch: Tally(rows={"logits": batch.logits}), sites=[], logits=True).rows["logits"]
    wanted, top = logits[: len(held_out)].log_softmax(-1), dict(zip(read.examples, logits.argmax(-1), strict=True))

    def divergence(logits: Tensor, _targets: Tensor, rows: Tensor) -> Tensor:
        return kl_div(logits.log_softmax(-1).cpu(), wanted[rows.cpu()], log_target=True, reduction="none").sum(-1)

    def agrees(logits: Tensor, _targets: Tensor, rows: Tensor) -> Tensor:
        return logits.argmax(-1).cpu() == wanted[rows.cpu()].argmax(-1)

    problems = Problems.from_tokens([prompts[row] for row in partners], [int(top[row]) for row in partners])
    return Study(study.model, problems, seed=study.seed), {"divergence": divergence, "agrees": agrees}
