"""A number as the model holds it while reading, for any tokenizer, and the spectrum of that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import provenance
from mechfourier.data.tasks import check_template
from mechfourier.data.tokenizing import bos_id
from mechfourier.engine.prompts import PromptBatch, Prompts
from mechfourier.engine.tally import Tally
from mechfourier.fourier.hidden.reading import Folds, Ridge, Tokens, WaveScore, beyond_tokens
from mechfourier.fourier.hidden.waves import Waves
from mechfourier.fourier.spectra import Spectra, background_fields
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import spectra

TEMPLATE = "Calculate {a}"
VALUES = range(300)
_FEWEST_VALUES, _MOST_VALUES = 20, 10_000


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class OperandSpectrum(Spectra):
    """The residual's spectrum over an operand's value, by `layer`, tested against its own smooth background.

    Where numbers take several tokens, a wave also has a `p_value` of 1 unless it is read from the state far better than
    from those tokens. Any network has period 10 and its harmonics from a number's last digit.
    """

    title = "Hidden state over an operand"
    keys = ("site", "layer")

    def summary(self) -> str:
        return f"Over {self.cycle} values in {self.provenance['template']!r}. {self._peak_sentence()}"

    def figure(self) -> Figure:
        title = f"{self.provenance['model']}: hidden state over the operand, by period"
        return spectra.spectrum_map(self.table, self.peaks(), value="excess", title=title)


def sweep_prompts(backend: Backend, template: str, values: range) -> list[list[int]]:
    """The template's tokens for each value of `{a}`."""
    backend.require_head("Sweeping an operand", "causal")
    if not backend.has_tokenizer:
        raise InputError(
            f"This fills in a template, but {backend.name} has no tokenizer. mf.fourier.operand_grid reads its states "
            "over the operands, and mf.fourier.modular_analysis its frequencies."
        )
    check_template(template, "a")
    is_run = isinstance(values, range) and values.step == 1
    if not is_run or not _FEWEST_VALUES <= values.stop - values.start <= _MOST_VALUES:
        raise InputError(
            f"values={values!r:.80} must be a range in steps of 1, of {_FEWEST_VALUES} to {_MOST_VALUES:,} numbers."
        )
    opening = [bos_id(backend.tokenizer)] if backend.prepends_bos else []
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

    return Prompts(backend, prompts).total(work, "Operand sweep").rows["states"].transpose(0, 1)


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
    backend = backend_of(model)
    prompts, chosen = sweep_prompts(backend, template, values), backend.layers(layers)
    states = dict(zip(chosen, last_states(backend, prompts, chosen), strict=True))
    found = background_fields(pd.DataFrame({"site": "resid", "layer": chosen}), list(states.values()))
    table = found["table"]
    table.loc[_from_tokens(table[table["p_value"] < 1], states, Tokens(prompts), values), "p_value"] = 1.0
    return OperandSpectrum(**found, provenance=provenance(**model_facts(backend), template=template, values=values))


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
