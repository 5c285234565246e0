"""A number as the model holds it while reading, for any tokenizer, and the spectrum of that."""

from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.stats import LEVEL
from mechfourier.core.verdicts import listed
from mechfourier.data import Problems, bos_id, check_template
from mechfourier.fourier.hidden.reading import Folds, Ridge, Tokens, WaveScore, beyond_tokens
from mechfourier.fourier.hidden.waves import Waves
from mechfourier.fourier.spectra import Spectra, background_fields
from mechfourier.plots import spectra
from mechfourier.study import Study

TEMPLATE = "Calculate {a}"
VALUES = range(300)
_FEWEST_VALUES, _MOST_VALUES = 20, 10_000


class OperandSpectrum(Spectra):
    """The residual's spectrum over an operand's value, by `layer`, tested against its own smooth background.

    Where numbers take several tokens, a wave also has a `p_value` of 1 unless it is read from the state far better than
    from those tokens. Any network has period 10 and its harmonics from a number's last digit.
    """

    title = "Hidden state over an operand"
    keys = ("site", "layer")

    def summary(self) -> str:
        opening = f"The operand of {self.provenance['template']!r} takes {self.cycle} values."
        if not (periods := self.provenance.get("from_tokens")):
            return f"{opening} {self._peak_sentence()}"
        found = self._peak_sentence() if len(self.peaks()) else "No wave is shown to be the model's own work."
        given = listed(f"{period:.4g}" for period in periods)
        return f"{opening} {found} The number's own tokens explain what stands out at period {given}."

    def figure(self) -> Figure:
        title = f"{self.provenance['model']}: hidden state over the operand, by period"
        return spectra.spectrum_map(self.table, self.peaks(), value="excess", title=title)


def operand_study(model: Any, template: str, values: range, seed: int = 0) -> Study:
    """The study of the template's tokens for each value of `{a}`, with nothing added after them."""
    parts = Study(model).parts
    parts.require_head("Sweeping an operand", "causal")
    if not parts.has_tokenizer:
        raise InputError(
            f"This fills in a template, but {parts.name} has no tokenizer. mf.fourier.operand_grid reads its states "
            "over the operands, and mf.fourier.modular_analysis its frequencies."
        )
    check_template(template, "a")
    is_run = isinstance(values, range) and values.step == 1
    if not is_run or not _FEWEST_VALUES <= values.stop - values.start <= _MOST_VALUES:
        raise InputError(
            f"values={values!r:.80} must be a range in steps of 1, of {_FEWEST_VALUES} to {_MOST_VALUES:,} numbers."
        )
    opening = [bos_id(parts.tokenizer)] if parts.prepends_bos else []
    texts = parts.tokenizer([template.format(a=value) for value in values], add_special_tokens=False)["input_ids"]
    return Study(model, Problems.from_tokens([opening + ids for ids in texts], [0] * len(values)), seed=seed)


def last_states(study: Study, layers: Indices | None) -> dict[int, Tensor]:
    """By layer, the residual at each prompt's last token."""
    return {study.parts.depth(point): x for point, x in study.activations(layers=layers).items()}


def operand_spectrum(
    model: Any, *, template: str = TEMPLATE, values: range = VALUES, layers: Indices | None = None
) -> OperandSpectrum:
    """Sweep `{a}` over `values`, and take the spectrum of each layer's residual at the prompt's last token.

    Args:
        model: A TransformerLens decoder.
        template: A prompt with `{a}`. End it with `{a}` to read the number itself (its last token, if it has several).
        values: The numbers that `{a}` takes.
        layers: The layers to read. By default, all.
    """
    study = operand_study(model, template, values)
    states = last_states(study, layers)
    found = background_fields(pd.DataFrame({"site": "resid", "layer": list(states)}), list(states.values()))
    table = found["table"]
    explained = _from_tokens(table[table["p_value"] < 1], states, Tokens(study.token_ids), values)
    strong = table.loc[explained].query(f"p_value <= {LEVEL}").sort_values("excess", ascending=False)
    table.loc[explained, "p_value"] = 1.0
    periods = strong["period"][~strong["period"].isin(table["period"][table["p_value"] <= LEVEL])].unique()
    return OperandSpectrum(**found, provenance=study.provenance(template=template, values=values, from_tokens=periods))


def _from_tokens(waves: pd.DataFrame, states: dict[int, Tensor], tokens: Tokens, values: range) -> list[int]:
    """The rows, each a `period` in a `layer`, that the state does not give far better than the tokens do."""
    if waves.empty or not tokens.are_shared:
        return []
    folds = Folds.of(values, torch.Generator().manual_seed(0))
    score = WaveScore(Waves(tuple(waves["period"].unique())), torch.tensor(values).double(), tokens, folds, slice(None))
    rows = []
    for layer, own in waves.groupby("layer"):
        read = pd.DataFrame(score.rows(Ridge(states[layer]).without(folds.rows)))
        rows += own.index[~own["period"].isin(read["period"][beyond_tokens(read, "r2")])].tolist()
    return rows
