"""Fitting neurons with terms, and naming them. Only the terms' fitted rows of `values` are ever fitted."""

from collections.abc import Iterator

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechfourier.core.stats import LEVEL
from mechfourier.core.verdicts import q_values
from mechfourier.fourier.accounts.terms import Label, Terms

Values = Float[Tensor, "row neuron"]
_AS_WELL = 0.8  # A simpler form wins with this share of what the best explains. A rectified wave is 84% one wave.
_LEAST_EXPLAINED = 0.5
_SHUFFLES = 999
_RIDGE = 1e-3


def best_terms(terms: Terms, values: Values, count: int) -> Int[Tensor, "neuron term"]:
    """Each neuron's terms, each the best for what the earlier ones leave (orthogonal matching pursuit)."""
    chosen = torch.zeros(values.shape[1], 0, dtype=torch.long)
    for _ in range(count):
        left = (values - fit(terms, chosen, values))[: terms.fitted]
        gains = torch.stack([left.T @ own[:, : terms.fitted].T for own in terms.columns.unbind(1)]).square_().sum(0)
        chosen = torch.cat([chosen, gains.argmax(1, keepdim=True)], dim=1)
    return chosen


def fit(terms: Terms, chosen: Int[Tensor, "#neuron term"], values: Float[Tensor, "known neuron"]) -> Values:
    """The least squares of each neuron on its terms and a constant, at every row."""
    design, mean = terms.columns[chosen].flatten(1, 2), values[: terms.fitted].mean(0)
    seen = design[:, :, : terms.fitted]
    inverse = torch.linalg.inv(seen @ seen.mT + _RIDGE * torch.eye(seen.shape[1]))
    products = torch.einsum("nr,ntr->nt", (values[: terms.fitted] - mean).T.contiguous(), seen)
    return mean + torch.einsum("ntr,nt->rn", design, torch.einsum("nts,ns->nt", inverse, products))


def named(accounts: dict[str, Terms], values: Values, generator: torch.Generator) -> pd.DataFrame:
    """Each neuron's simplest form that does as well as any on the fitted rows, and its test on the other rows."""
    count = accounts["waves"].fitted
    labels, sizes, own_fits = zip(*(form for own in accounts.values() for form in _forms(own, values)), strict=True)
    fits, size = torch.stack(own_fits), torch.tensor(sizes)[:, None]
    # Generalised cross-validation, or a large table would win by fitting noise.
    scores = 1 - (1 - _explained(fits[:, :count], values[:count])) / (1 - size / count) ** 2
    winners = torch.where(scores >= _AS_WELL * scores.amax(0), scores - size, -torch.inf).argmax(0)
    predicted, unseen = fits[winners, count:, range(len(winners))].T, values[count:]
    orders = [torch.arange(len(unseen)), *(torch.randperm(len(unseen), generator=generator) for _ in range(_SHUFFLES))]
    deviations = unseen - unseen.mean(0)
    agreements = torch.stack([(predicted[order] * deviations).sum(0) for order in orders])
    p_values = (agreements >= agreements[0]).double().mean(0).tolist()
    table = pd.DataFrame([labels[own][row] for row, own in enumerate(winners)], columns=["kind", "of", "form"])
    table = table.assign(explained=_explained(predicted, unseen).tolist(), p_value=p_values, q_value=q_values(p_values))
    is_named = (table["explained"] >= _LEAST_EXPLAINED) & (table["q_value"] <= LEVEL)
    table.loc[~is_named, ["kind", "of", "form"]] = "none", "", ""
    return table


def _forms(terms: Terms, values: Values) -> Iterator[tuple[list[Label], int, Values]]:
    """The best single term, and each whole table: every neuron's label, the number of terms, and the fit."""
    single, tables = [], dict[Label, list[int]]()
    for place in terms.columns.flatten(1).any(1).nonzero()[:, 0].tolist():
        kind, of, form = terms.labels[place]
        if kind in ("wave", "range", "carry"):
            single.append(place)
        elif kind in ("residues", "table"):
            tables.setdefault((kind, of, form), []).append(place)
        if of in ("a", "b") and form.endswith("digit"):  # A function of a's digit plus one of b's needs no pairs.
            tables.setdefault((kind, "a and b", form), []).append(place)
    alone = Terms([terms.labels[place] for place in single], terms.columns[single], terms.fitted)
    best = best_terms(alone, values, 1)
    yield [alone.labels[place] for place in best[:, 0]], 1, fit(alone, best, values)
    for label, places in tables.items():
        yield [label] * values.shape[1], len(places), fit(terms, torch.tensor([places]), values)


def _explained(fits: Float[Tensor, "*form row neuron"], values: Values) -> Float[Tensor, "*form neuron"]:
    variance = values.var(0, correction=0)
    return torch.where(variance > 0, 1 - (fits - values).square().mean(-2) / variance, 0)
