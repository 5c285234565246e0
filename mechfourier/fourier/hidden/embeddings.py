"""Fourier features in the number tokens' own embeddings, before any layer has run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from plotly.graph_objects import Figure

from mechfourier.core.errors import InputError, check_choice, check_count
from mechfourier.core.result import Result, provenance
from mechfourier.fourier.space import NumberLine
from mechfourier.fourier.spectra import Spectra, background_fields
from mechfourier.plots import number_line
from mechfourier.plots.spectra import spectrum_lines
from mechfourier.study import Numbers, Study

_FEWEST_FOR_A_BACKGROUND = 20


class EmbeddingSpectrum(Spectra):
    """Spectra by `model` and `site` ("embedding", "unembedding"), each tested against its own smooth background."""

    title = "Number embeddings"
    keys = ("model", "site")
    glossary: ClassVar = {"site": ("label", "The matrix: the input embedding or the unembedding.")}

    def summary(self) -> str:
        return f"The spectrum runs over {self.cycle} numbers. {self._peak_sentence()}"

    def overview(self) -> pd.DataFrame:
        return self._shown(self.peaks().drop_duplicates(["model", "component"]).sort_values("model", kind="stable"))

    def figure(self) -> Figure:
        def panels(table: pd.DataFrame) -> pd.DataFrame:
            tied = table["model"].isin(self.provenance["tied"])
            names = table["model"] + ": " + table["site"].where(~tied, "embedding and unembedding (tied)")
            return table.assign(panel=names)[~tied | (table["site"] == "embedding")]

        return spectrum_lines(panels(self.table), panels(self.peaks()), panel="panel", title=self.title)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class EmbeddingClusters(Result):
    """Each `number` with its t-SNE place (`x`, `y`) and its k-means `cluster`.

    Attributes:
        agreement: Adjusted mutual information of the clusters with magnitude and with residues. Chance is 0.
    """

    title = "Clusters of number embeddings"
    glossary: ClassVar = {
        "grouping": ("label", "A way to sort the numbers into groups."),
        "adjusted_mutual_information": ("number", "How well the clusters match those groups: 0 by chance, at most 1."),
    }

    agreement: pd.DataFrame

    def summary(self) -> str:
        scores = self.agreement.set_index("grouping")["adjusted_mutual_information"]
        return (
            f"The clusters agree best with the numbers' {scores.idxmax()}, at {scores.max():z.2f}. Chance gives 0, and "
            "a perfect match 1."
        )

    def overview(self) -> pd.DataFrame:
        return self.agreement

    def figure(self) -> Figure:
        return number_line.cluster_map(self.table, title=f"Number embeddings of {self.provenance['model']} (t-SNE)")


def embedding_spectrum(models: Any, *, numbers: Numbers = None) -> EmbeddingSpectrum:
    """The spectrum over the numbers of their input embeddings and unembeddings, for decoders and encoders.

    Args:
        models: One TransformerLens model, a list of them, or a mapping from names to them. Several are compared on the
            numbers that they all have.
        numbers: The number space: a count, a range or a list of tokens. By default, the tokenizer's longest run of
            numbers from 0.
    """
    studies = _by_name(models, numbers)
    lines = {name: NumberLine(study.numbers) for name, study in studies.items()}
    size, start = min(line.size for line in lines.values()), next(iter(lines.values())).start
    residues = any(line.spelling.ids for line in lines.values())
    if residues and len({(line.size, line.spelling.ids) for line in lines.values()}) > 1:
        raise InputError("These models do not share one circle of residues. Take their spectra one at a time.")
    signals, tied, notes = {}, [], []
    for name, study in studies.items():
        parts, ids = study.parts, lines[name].spelling.token_ids[:size]
        signals[name, "embedding"] = parts.token_vectors("embedding", ids)
        if parts.head in ("causal", "masked"):
            signals[name, "unembedding"] = parts.token_vectors("unembedding", ids)
            if torch.equal(signals[name, "embedding"], signals[name, "unembedding"]):
                tied.append(name)
    if size < _FEWEST_FOR_A_BACKGROUND:
        notes.append(f"With only {size} numbers, there are too few components to fit a background and test a peak.")
    return EmbeddingSpectrum(
        **background_fields(
            pd.DataFrame(signals.keys(), columns=["model", "site"]), list(signals.values()), residues=residues
        ),
        provenance=provenance(model=list(studies), tied=tied, numbers=[start, start + size - 1]),
        notes=notes,
    )


def _by_name(models: Any, numbers: Numbers) -> dict[str, Study]:
    if isinstance(models, Mapping):
        named = [(name, Study(model, numbers=numbers)) for name, model in models.items()]
    else:
        listed = models if isinstance(models, list | tuple) else [models]
        named = [(study.parts.name, study) for study in (Study(model, numbers=numbers) for model in listed)]
    if not named or len(dict(named)) < len(named):
        names = [name for name, _ in named]
        raise InputError(f"The models are named {names}. Pass a dictionary that gives each a name of its own.")
    return dict(named)


def embedding_clusters(
    model: Any, *, site: str = "embedding", clusters: int = 10, numbers: Numbers = None, seed: int = 0
) -> EmbeddingClusters:
    """The paper's picture of number embeddings: t-SNE for the places, k-means on the embeddings for the groups.

    Args:
        model: A TransformerLens model.
        site: The matrix to read: "embedding" or "unembedding".
        clusters: How many groups k-means makes.
        numbers: A count, a range or a list of tokens. By default, the tokenizer's longest run of numbers from 0.
        seed: Fixes t-SNE and k-means.
    """
    from sklearn.cluster import KMeans
    from sklearn.manifold import TSNE
    from sklearn.metrics import adjusted_mutual_info_score

    check_choice("site", site, ("embedding", "unembedding"))
    check_count("clusters", clusters, 2)
    check_count("seed", seed, 0, 2**32 - 1)
    study = Study(model, numbers=numbers)
    parts = study.parts
    if site == "unembedding":
        parts.require_head("An unembedding", "causal", "masked")
    if not parts.has_tokenizer:
        raise InputError(
            f"The clusters are set against magnitude and last digits, which the residues of {parts.name} do not "
            "have. mf.fourier.modular_analysis draws their embeddings as circles."
        )
    line = NumberLine(study.numbers)
    if line.size <= clusters:
        raise InputError(f"{line.size} numbers are too few for {clusters} clusters. Pass a smaller clusters=.")
    vectors, values = parts.token_vectors(site, line.spelling.token_ids[: line.size]).numpy(), np.arange(line.size)
    x, y = TSNE(perplexity=min(30, (line.size - 1) / 3), random_state=seed).fit_transform(vectors).T
    groups = KMeans(clusters, n_init=10, random_state=seed).fit_predict(vectors)
    number = values + line.start
    groupings = {"magnitude": values * clusters // line.size, "multiples of 10": number % 10 == 0}
    groupings |= {f"residue modulo {modulus}": number % modulus for modulus in (2, 5, 10)}
    scores = [(name, adjusted_mutual_info_score(labels, groups)) for name, labels in groupings.items()]
    return EmbeddingClusters(
        table=pd.DataFrame({"number": number, "x": x, "y": y, "cluster": groups}),
        agreement=pd.DataFrame(scores, columns=["grouping", "adjusted_mutual_information"]),
        provenance=provenance(model=parts.name, site=site, numbers=line.facts()["numbers"], seed=seed),
    )
