"""Other views of some samples: the openings of texts, and images as the model sees them."""

from dataclasses import replace

import torch
from jaxtyping import UInt8
from torch import Tensor

from mechfourier.engine.samples import Samples


def cut_to_openings(samples: Samples, max_tokens: int) -> None:
    """Keep the start of each piece, with the token that closes an encoder's input."""
    samples.max_tokens = samples.max_tokens and min(samples.max_tokens, max_tokens)
    for row, piece in enumerate(samples.pieces):
        ids = piece.ids[:max_tokens].copy()
        if samples.backend.head != "causal" and int(piece.ids[-1]) in samples.special:
            ids[-1] = piece.ids[-1]
        samples.pieces[row] = replace(piece, ids=ids)


def pictures_of(samples: Samples) -> UInt8[Tensor, "image height width 3"]:
    """The model's input with its normalisation undone, so that patches lie where they are drawn."""
    pixels, processor = samples.media(samples.origin).permute(0, 2, 3, 1), samples.processor
    if processor.do_normalize:
        pixels = pixels * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)
    if processor.do_rescale:
        pixels = pixels / processor.rescale_factor
    return pixels.round().clamp(0, 255).to(torch.uint8)
