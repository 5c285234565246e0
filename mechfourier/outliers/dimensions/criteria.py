"""Related definitions of an outlier, all from the size of the hidden states."""

import pandas as pd
import torch

from mechfourier.core.massive import MassiveRule, median_sizes
from mechfourier.core.reading import Glossary
from mechfourier.core.tables import table_of
from mechfourier.outliers.causes.geometry import ANISOTROPIC, cosine_parts, direction_sums
from mechfourier.study import Batch, Tally

CRITERIA: Glossary = {
    "largest": ("number", "Its largest magnitude in any block's output."),
    "emergent": ("label", "Whether it is large in many layers and at many positions (Dettmers et al.)."),
    "massive": ("label", "Whether it exceeds 100 and is 1,000 times the median activation (Sun et al.)."),
    "rogue_share": ("share", "Its largest part of a layer's mean cosine (Timkey and van Schijndel)."),
}
_EMERGENT_SIZE, _EMERGENT_LAYERS, _EMERGENT_POSITIONS = 6, 0.25, 0.06


def tally_criteria(batch: Batch) -> Tally:
    """What a batch adds to the criteria, from its tokens at every block's output."""
    states = batch.stacked("resid")
    sizes = states.abs()
    texts = [own.transpose(0, 1) for own in batch.by_row(sizes)]
    massive = [own.amax(1) > MassiveRule().limits(median_sizes(own))[:, None] for own in texts]
    sums = direction_sums(states, torch.ones_like(states[:1, 0]))
    sums["positions"] = (sizes >= _EMERGENT_SIZE).any(1).sum(0)
    return Tally(sums, {"largest": sizes.amax(0), "massive": torch.cat(massive).any(0)})


def criteria_table(total: Tally) -> pd.DataFrame:
    """The `CRITERIA` of each dimension."""
    in_layers = (total.maxima["largest"] >= _EMERGENT_SIZE).double().mean(0) >= _EMERGENT_LAYERS
    at_positions = total.sums["positions"] / total.sums["count"] >= _EMERGENT_POSITIONS
    (parts,) = cosine_parts(total.sums)
    anisotropy = parts.sum(1, keepdim=True)
    return table_of(
        largest=total.maxima["largest"].amax(0),
        emergent=in_layers & at_positions,
        massive=total.maxima["massive"],
        rogue_share=torch.where(anisotropy >= ANISOTROPIC, parts / anisotropy, 0).amax(0),
    )
