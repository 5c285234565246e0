"""A number as the model holds it while reading, for any tokenizer, and the spectrum of that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError
from mechfourier.core.result import provenance
from mechfourier.data.spelling import find_spelling
from mechfourier.data.tasks import check_template
from mechfourier.data.tokenizing import bos_id
from mechfourier.engine.prompts import PromptBatch, Prompts
from mechfourier.engine.tally import Tally
from mechfourier.fourier.spectra import Spectra, background_fields
from mechfourier.models.backends import Backend, backend_of
from mechfourier.models.record import model_facts
from mechfourier.plots import spectra

TEMPLATE = "Calculate {a}"
VALUES = range(300)
LAST_DIGIT_NOTE = (
    "This tokenizer writes digit by digit, so at a number's last token period 10 and its harmonics (2, 2.5, 3.33 and "
    "5) are that token's identity. Any such model has them."
)
_FEWEST_VALUES, _MOST_VALUES = 20, 10_000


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


def last_digit_notes(backend: Backend, template: str) -> list[str]:
    """Says so if the template's last token is just the number's last digit."""
    is_last_digit = template.endswith("}") and find_spelling(backend.tokenizer).by_digit
    return [LAST_DIGIT_NOTE] if is_last_digit else []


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
    chosen = backend.layers(layers)
    states = last_states(backend, sweep_prompts(backend, template, values), chosen)
    return OperandSpectrum(
        **background_fields(pd.DataFrame({"site": "resid", "layer": chosen}), list(states)),
        provenance=provenance(**model_facts(backend), template=template, values=values),
        notes=last_digit_notes(backend, template),
    )
