"""Models whose waves are known, for the experiments that intervene on them."""

import math
from functools import cache
from unittest import mock

import torch

import mechfourier as mf
from mechfourier.interventions.controls import Draws
from tests import tiny

MODULUS = 59
FREQUENCIES = [3, 11, 24]
UNUSED, CONSTANT = 7, 17


def with_few_draws(function):
    """Gives each control two draws, for a test that runs a whole suite and looks at no p-value."""

    def capped(draws):
        vars(draws)["count"] = min(draws.count, 2)

    return mock.patch.object(Draws, "__post_init__", capped)(function)


@cache
def copier(*periods, size=40):
    """`tiny.planted_periods`. Tests share them, so none may change them."""
    return tiny.planted_periods(list(periods), size=size)


@cache
def quiet_copier(*periods, size=40):
    """The same with a tenth of the noise in its readout, which would make any push as harmful as losing a wave."""

    def load(plain, tokenizer):
        plain.lm_head.weight.data[:, 8 * len(periods) :] *= 0.1
        return mf.load(plain, tokenizer=tokenizer)

    return tiny.planted_periods(list(periods), size=size, load=load)


@cache
def circle():
    """A model with no tokenizer whose residual carries its last token to the logits, as waves modulo 59.

    Frequency 11 is a twentieth as strong as the others. The logits also hold a constant wave of frequency 17, and a
    faint one of frequency 7, which is read in part from the directions of frequency 3.
    """
    model = tiny.toy(d_vocab=MODULUS + 1, d_vocab_out=MODULUS)

    def wave(frequency):
        angles = 2 * math.pi * frequency * torch.arange(MODULUS) / MODULUS
        return torch.stack([angles.cos(), angles.sin()], dim=1)

    embedding = torch.zeros(MODULUS + 1, 32)
    embedding[:MODULUS, :6] = torch.cat([wave(k) for k in FREQUENCIES], dim=1)
    embedding[:, 6], embedding[:, 8] = 3, 1
    unembedding = 1e-4 * torch.randn(MODULUS, 32, generator=torch.Generator().manual_seed(0))
    unembedding[:, :10] = 0
    unembedding[:, :6] = torch.cat([20 * wave(3), wave(11), 20 * wave(24)], dim=1)
    unembedding[:, :2] += 0.001 * wave(UNUSED)
    unembedding[:, 6:10] = torch.cat([0.001 * wave(UNUSED), 0.3 * wave(CONSTANT)], dim=1)
    planted = {matrix.shape: matrix for matrix in (embedding, unembedding, unembedding.T)}
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(planted.get(weight.shape, torch.zeros(())))
    return model, mf.Problems.from_tokens([[MODULUS, n] for n in range(MODULUS)], range(MODULUS))
