"""Models that add by construction. Each question, such as "12 + 30 =", is one token, whose embedding holds the sum."""

import math
import string
from functools import cache

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import mechfourier as mf
from tests import tiny

TEMPLATE = "{a} + {b} ="
OPERANDS = range(10, 50)
PAIRS = [(a, b) for a in OPERANDS for b in OPERANDS]
PERIODS = [2, 2.5, 10 / 3, 5, 10]
WIDTH = 96
UNITS, TENS, DIFFERENCE = slice(0, 10), slice(10, 20), slice(20, 28)
"""Where the question's embedding holds each. Attention copies all three to the same places plus `COPIED`."""
COPIED, OUTPUT = 28, slice(56, 66)
_IS_DIGIT, _IS_SPACE, _NOISE, _BALLAST = 66, 67, slice(68, 93), 1000.0


def task():
    return mf.addition(operands=OPERANDS, templates=TEMPLATE)


def waves(values, periods=PERIODS):
    angles = 2 * math.pi * torch.as_tensor(values)[:, None] / torch.tensor(periods, dtype=torch.float64)
    return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1).float()


def copied(part):
    return slice(part.start + COPIED, part.stop + COPIED)


def _blank(numbers, width, *others):
    """A GPT-2 of zeros, its tokenizer, and the ids of the questions and of the numbers."""
    questions, numerals = [TEMPLATE.format(a=a, b=b) for a, b in PAIRS], [str(n) for n in range(numbers)]
    pieces = dict.fromkeys(["<end>", *string.printable, *numerals, *questions, *others])
    vocabulary = {piece: place for place, piece in enumerate(pieces)}
    core = Tokenizer(models.WordPiece(vocabulary, unk_token="<end>", continuing_subword_prefix=""))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d+ \+ \d+ =| 0|\d+|.|\n"), "isolated")
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<end>", eos_token="<end>")
    options = {"hidden_size": width, "activation_function": "relu", "tie_word_embeddings": False}
    model, _ = tiny.plain("gpt2", tokenizer=tokenizer, **options)
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.fill_(float("ln_" in name and name.endswith("weight")))
    return model, tokenizer, [vocabulary[text] for text in questions], [vocabulary[text] for text in numerals]


@cache
def memoriser():
    """Its numbers are single tokens. It can add only in this template, and only operands from 10 to 49."""
    model, tokenizer, questions, numerals = _blank(100, 16, " 0")  # So that prompts need not end in a space.
    model.transformer.wte.weight[questions, :8] = waves([a + b for a, b in PAIRS], [3, 5, 10, 100])
    model.transformer.wte.weight[:, 8:] = -model.transformer.wte.weight[:, :8]
    model.lm_head.weight[numerals, :8] = waves(range(100), [3, 5, 10, 100])
    return mf.load(model, tokenizer=tokenizer)


def digit_adder_parts():
    """It writes digit by digit, in three layers of which the first does nothing.

    The attention of layer 1 brings the waves of a + b, of its tens and of a - b to the last position. The MLP of layer
    2 hands the units or the tens on to the unembedding, and nothing reads a - b.
    """
    model, tokenizer, questions, digits = _blank(10, WIDTH)
    body, generator = model.transformer, torch.Generator().manual_seed(0)
    embedding, sums = body.wte.weight, torch.tensor([a + b for a, b in PAIRS])
    embedding[questions, UNITS], embedding[questions, TENS] = waves(sums), waves(sums // 10)
    embedding[questions, DIFFERENCE] = waves([a - b for a, b in PAIRS], PERIODS[1:])
    embedding[questions, :COPIED] += 0.05 * torch.randn(len(PAIRS), COPIED, generator=generator)
    embedding[digits, _IS_DIGIT] = embedding[tokenizer.convert_tokens_to_ids(" "), _IS_SPACE] = 1
    # A huge constant makes every LayerNorm nearly the identity.
    body.wpe.weight[:, -2:] = torch.tensor([_BALLAST, -_BALLAST])
    for name, weight in model.named_parameters():
        if "ln_" in name and name.endswith("weight"):
            weight.fill_(_BALLAST * math.sqrt(2 / WIDTH))
    embedding[:, -3] = -embedding.sum(1)

    attention, mlp = body.h[1].attn, body.h[2].mlp
    attention.c_attn.weight[:COPIED, 2 * WIDTH : 2 * WIDTH + COPIED] = torch.eye(COPIED)  # It attends evenly.
    attention.c_proj.weight[:COPIED, COPIED : 2 * COPIED] = 3 * torch.eye(COPIED)
    attention.c_proj.weight[:COPIED, _NOISE] = 0.1 * torch.randn(COPIED, 25, generator=generator)
    attention.c_proj.weight[:, -3] = -attention.c_proj.weight.sum(1)
    both_signs = torch.cat([torch.eye(10), -torch.eye(10)], dim=1)
    for neurons, part, gate in ((slice(0, 20), UNITS, _IS_DIGIT), (slice(20, 40), TENS, _IS_SPACE)):
        mlp.c_fc.weight[copied(part), neurons], mlp.c_fc.weight[gate, neurons] = both_signs, 10
        mlp.c_fc.bias[neurons], mlp.c_proj.weight[neurons, OUTPUT] = -10, both_signs.T
    mlp.c_proj.weight[:, -3] = -mlp.c_proj.weight.sum(1)
    model.lm_head.weight[digits, OUTPUT] = 2 * waves(range(10))
    model.lm_head.weight[0, _IS_DIGIT] = -5  # So that no text leaves all the logits at zero.
    return model, tokenizer


@cache
def digit_adder():
    model, tokenizer = digit_adder_parts()
    return mf.load(model, tokenizer=tokenizer)
