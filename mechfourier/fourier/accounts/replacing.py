"""The contest by intervention: the neurons are replaced by each account's fit, with as many terms."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from mechfourier.core.edit import Edit
from mechfourier.core.replacement import replacement
from mechfourier.core.stats import rate_columns, ratio_columns, ratio_interval
from mechfourier.core.verdicts import judged, untested
from mechfourier.fourier.accounts.fits import Values, best_terms, fit
from mechfourier.fourier.accounts.terms import Terms
from mechfourier.study import INTACT, Draws, Evidence, Study, Trial

_TERMS = (1, 2, 4, 8, 16)
_ENOUGH = 0.8  # The accounts are compared at the fewest terms with which one of them keeps this share.
_ROUNDING = 1e-3
_MEANS = "waves", 0  # No terms leave the constant.


def contest(
    accounts: dict[str, Terms], neurons: pd.DataFrame, values: Values, choosing: Study, testing: Study, controls: int
) -> tuple[dict[str, Any], list[str]]:
    """The result's `kept`, `layers` and `test`, and the notes on them. Row i of `values` is the data's problem i."""
    chosen = {name: best_terms(terms, values, _TERMS[-1]) for name, terms in accounts.items()}

    def replaced(name: str, size: int, *, layer: int | None = None, shuffle: torch.Generator | None = None) -> Edit:
        known = values if shuffle is None else values[torch.randperm(accounts[name].fitted, generator=shuffle)]
        own = neurons if layer is None else neurons[neurons["layer"] == layer]
        return replacement(own, fit(accounts[name], chosen[name][own.index, :size], known[:, own.index]))

    def shuffles(draws: Draws) -> dict[str, list[Edit]]:
        return {"shuffled operands": draws.each("shuffle", lambda own: replaced(*leader, shuffle=own))}

    sizes, layers = list(product(accounts, _TERMS)), sorted(set(neurons["layer"]))
    edits: dict[Any, Any] = {own: replaced(*own) for own in [_MEANS, *sizes]}
    surveyed = _weighed(choosing, edits, 0)
    keeps = {own: _kept(surveyed, own)["keeps"] for own in sizes}
    size = min((own[1] for own in sizes if keeps[own] >= _ENOUGH), default=_TERMS[-1])
    leader, rival = sorted(product(accounts, [size]), key=lambda own: abs(1 - keeps[own]))

    generator = torch.Generator().manual_seed(testing.seed)
    edits |= {(own, "shuffled"): replaced(*own, shuffle=generator) for own in sizes}
    edits |= {(own, layer): replaced(*own, layer=layer) for own, layer in product([_MEANS, leader, rival], layers)}
    tested = _weighed(testing, edits | {leader: Trial(edits[leader], shuffles)}, controls)
    kept = pd.DataFrame(sizes, columns=["account", "terms"]).join(pd.DataFrame(_kept(tested, own) for own in sizes))
    kept["parameters"] = len(neurons) * (1 + 3 * kept["terms"])
    kept["shuffled"] = [_kept(tested, (own, "shuffled"))["keeps"] for own in sizes]
    alone = [
        {"layer": layer, "account": name, **_kept(tested, ((name, size), layer), (_MEANS, layer))}
        for layer, name in product(layers, accounts)
    ]
    test = {"account": leader[0], "terms": size, "pairs": len(testing), **_kept(tested, leader)}
    test |= _share("lead", tested, leader, rival, _MEANS) | {"means_accuracy": _kept(tested, _MEANS)["accuracy"]}
    test |= judged(tested.contests).get(leader, untested())
    return {"kept": kept, "layers": pd.DataFrame(alone), "test": pd.DataFrame([test])}, tested.notes


def _log_odds(logits: Tensor, targets: Tensor) -> Tensor:
    """Of the right token. Unlike its loss, this does not level off while the answer is still right."""
    right = targets.to(logits.device)[:, None]
    return logits.gather(1, right)[:, 0] - logits.scatter(1, right, -torch.inf).logsumexp(1)


def _weighed(study: Study, edits: Mapping[Any, Edit | Trial], controls: int) -> Evidence:
    trials = {name: own if isinstance(own, Trial) else Trial(own, controls=False) for name, own in edits.items()}
    options: dict[str, Any] = {"controls": controls, "control_examples": None, "label": "Replacing neurons"}
    return study.weigh(trials, metric=_log_odds, direction="rise", baseline=_MEANS, **options)


def _share(column: str, evidence: Evidence, name: Any, over: Any, means: Any) -> dict[str, float]:
    """One condition's gain over another, as a share of the log odds `at_stake` with the means, if any clearly are."""
    odds = {own: scores["metric"] for own, scores in evidence.scores.items()}
    lost = odds[INTACT] - odds[means]
    stake, low, _ = ratio_interval(lost, torch.ones_like(lost))
    whole = lost if low > _ROUNDING else lost * torch.nan
    return ratio_columns(column, odds[name] - odds[over], whole) | {"at_stake": stake}


def _kept(evidence: Evidence, name: Any, means: Any = _MEANS) -> dict[str, float]:
    return _share("keeps", evidence, name, means, means) | rate_columns("accuracy", evidence.scores[name].hits)
