"""Whether a dimension's size tracks how frequent the token is."""

import random
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from plotly.graph_objects import Figure
from scipy.stats import rankdata
from torch import Tensor

from mechfourier.core.edit import Indices
from mechfourier.core.errors import InputError, check_count, warn
from mechfourier.core.result import Result, provenance
from mechfourier.data.counts import Counts
from mechfourier.engine.processes import from_every_process
from mechfourier.engine.samples import SampleBatch, Samples
from mechfourier.engine.tally import Tally
from mechfourier.models.backends import Backend, backend_of
from mechfourier.outliers.dimensions.zeroing import RANDOM_DIMS, checked_dims, random_dims
from mechfourier.outliers.states import read_states, stream_points
from mechfourier.plots import charts


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FrequencyCorrelation(Result):
    """`pearson` and `spearman` correlation of a dimension's magnitude with the token's count.

    Rows are by `layer` (-1 is the embedding), `dim`, and with or without `special_tokens`. Those marked `control` are
    random dimensions.

    Attributes:
        coverage: The share of the text's ordinary tokens that have a count. The others are left out.
    """

    title = "Correlation with token frequency"

    coverage: float

    def summary(self) -> str:
        best = ", ".join(f"{row.dim}: {row.pearson:+.2f} in layer {row.layer}" for row in self.overview().itertuples())
        controls = self.table.query("control and not special_tokens")["pearson"].abs()
        against = f" Random dimensions average |r| = {controls.mean():.2f}." if len(controls) else ""
        return f"Strongest Pearson r without special tokens: {best}.{against} Coverage is {self.coverage:.1%}."

    def overview(self) -> pd.DataFrame:
        """Each dimension in the layer where its Pearson correlation is strongest."""
        rows = self.table.query("not control and not special_tokens")
        return rows.loc[rows["pearson"].abs().fillna(0).groupby(rows["dim"], sort=False).idxmax()]

    def figure(self) -> Figure:
        table = self.table.melt(["layer", "dim", "control", "special_tokens"], var_name="kind", value_name="r")
        table["panel"] = (
            table["kind"].str.title() + np.where(table["special_tokens"], ", with", ", without") + " special tokens"
        )
        table = charts.pool_controls(table, ["panel", "layer"], "r")
        return charts.chart("line", table, "layer", "r", color="dim", facet="panel", title=self.title)


def count_table(backend: Backend, counts: Counts) -> Tensor:
    """Each token id's count, for every id that the model can read or write."""
    if backend.modality != "text":
        raise InputError(f"Token frequency needs a model of text, but {backend.name} takes {backend.modality}.")
    if not isinstance(counts, Counts):
        raise InputError("counts= takes what mf.count_tokens or mf.read_counts returns.")
    table = counts.by_id(backend.tokenizer)
    size = backend.vocab_size
    return torch.nn.functional.pad(table, (0, max(0, size - len(table))))


def coverage_notes(coverage: float) -> list[str]:
    if not coverage > 0:
        raise InputError("No token of the text has a count. The counts are for another tokenizer or another language.")
    message = (
        f"Only {coverage:.0%} of the tokens have a count; the rest are left out. Are the counts for this tokenizer?"
    )
    return [warn(message)] if coverage < 0.9 else []


def frequency_correlation(
    model: Any,
    texts: Any,
    dims: Indices,
    counts: Counts,
    *,
    controls: int = RANDOM_DIMS,
    sample: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
) -> FrequencyCorrelation:
    """Correlate `abs(hidden[dim])` with the token's corpus count, layer by layer. Options as in `dim_damage`."""
    check_count("controls", controls, 0)
    backend = backend_of(model)
    dims, table, points = checked_dims(backend, dims), count_table(backend, counts), stream_points(backend)
    samples = Samples(backend, texts, sample=sample, max_tokens=max_tokens, seed=seed, scored=False)
    columns = dims + random_dims(backend, dims, controls, random.Random(seed))
    with ExitStack() as stack:
        # Ranks need every value at once, so the values wait on disk and come back one layer at a time.
        files = {name: stack.enter_context(tempfile.TemporaryFile()) for name in ("tokens", *points)}

        def work(batch: SampleBatch) -> Tally:
            states, kept = read_states(samples, batch, list(points.values())), batch.real & (table[batch.tokens] > 0)
            files["tokens"].write(
                torch.stack([batch.tokens[kept], batch.ordinary[kept]], dim=1).int().numpy().tobytes()
            )
            for layer, point in points.items():
                files[layer].write(states[point][..., columns][kept].abs().float().numpy().tobytes())
            return Tally({"covered": (kept & batch.ordinary).sum(), "ordinary": batch.ordinary.sum()})

        def recall(name: int | str, dtype: type, width: int) -> np.ndarray:
            files[name].seek(0)
            return np.concatenate(from_every_process(backend, np.fromfile(files[name], dtype).reshape(-1, width)))

        sums = samples.total(work, "Frequency correlation").sums
        coverage = float(sums["covered"] / sums["ordinary"])
        notes, rows = coverage_notes(coverage), []
        ids, ordinary = recall("tokens", np.int32, 2).T
        subsets = {False: ordinary > 0, True: np.ones(len(ids), dtype=bool)}
        known = {special: (count := table.numpy()[ids[kept]], rankdata(count)) for special, kept in subsets.items()}
        for layer in points:
            for dim, sizes in zip(columns, recall(layer, np.float32, len(columns)).T, strict=True):
                for special, kept in subsets.items():
                    pearson, spearman = (
                        _pearson(sizes[kept], known[special][0]),
                        _pearson(rankdata(sizes[kept]), known[special][1]),
                    )
                    rows.append((layer, dim, dim not in dims, special, pearson, spearman))
    return FrequencyCorrelation(
        table=pd.DataFrame(rows, columns=["layer", "dim", "control", "special_tokens", "pearson", "spearman"]),
        coverage=coverage,
        provenance=provenance(**samples.facts(), dims=dims, tokens=int(sums["covered"])),
        notes=notes,
    )


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.corrcoef(first, second)[0, 1])
