"""Models that add by construction. In most, a question such as "12 + 30 =" is one token, which holds the sum."""

import math
import string
from functools import cache

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import one_hot

import mechfourier as mf
from tests import tiny

TEMPLATE = "{a} + {b} ="
SPELLED_OUT = "{a}+{b}="
"""A question that is four tokens."""
OPERANDS = range(10, 50)
PAIRS = [(a, b) for a in OPERANDS for b in OPERANDS]
PERIODS = [2, 2.5, 10 / 3, 5, 10]
WIDTH = 96
UNITS, TENS, DIFFERENCE = slice(0, 10), slice(10, 20), slice(20, 28)
"""Where the question's embedding holds each. Attention copies all three to the same places plus `COPIED`."""
COPIED, OUTPUT = 28, slice(56, 66)
_IS_DIGIT, _IS_SPACE, _NOISE, _BALLAST = 66, 67, slice(68, 93), 1000.0


def task(template=TEMPLATE):
    return mf.addition(operands=OPERANDS, templates=template)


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


def _without_norms(model):
    """A huge constant makes every LayerNorm nearly the identity. It takes the last three dimensions."""
    for name, weight in model.named_parameters():
        if "ln_" in name and name.endswith("weight"):
            weight.fill_(_BALLAST * math.sqrt(2 / len(weight)))
        elif name.endswith(("wte.weight", "wpe.weight", "c_proj.weight")):
            weight[:, -3] = -weight.sum(1)
    model.transformer.wpe.weight[:, -2:] = torch.tensor([_BALLAST, -_BALLAST])
    return model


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

    attention, mlp = body.h[1].attn, body.h[2].mlp
    attention.c_attn.weight[:COPIED, 2 * WIDTH : 2 * WIDTH + COPIED] = torch.eye(COPIED)  # It attends evenly.
    attention.c_proj.weight[:COPIED, COPIED : 2 * COPIED] = 3 * torch.eye(COPIED)
    attention.c_proj.weight[:COPIED, _NOISE] = 0.1 * torch.randn(COPIED, 25, generator=generator)
    both_signs = torch.cat([torch.eye(10), -torch.eye(10)], dim=1)
    for neurons, part, gate in ((slice(0, 20), UNITS, _IS_DIGIT), (slice(20, 40), TENS, _IS_SPACE)):
        mlp.c_fc.weight[copied(part), neurons], mlp.c_fc.weight[gate, neurons] = both_signs, 10
        mlp.c_fc.bias[neurons], mlp.c_proj.weight[neurons, OUTPUT] = -10, both_signs.T
    model.lm_head.weight[digits, OUTPUT] = 2 * waves(range(10))
    model.lm_head.weight[0, _IS_DIGIT] = -5  # So that no text leaves all the logits at zero.
    return _without_norms(model), tokenizer


@cache
def digit_adder():
    model, tokenizer = digit_adder_parts()
    return mf.load(model, tokenizer=tokenizer)


_NUMBERS, _LOGITS = torch.arange(100), slice(0, 100)
_STRENGTH, _GAIN = 0.01, 800.0  # The logits stay far below the ballast until the unembedding.


def _same(first, second):
    return _STRENGTH * (first[:, None] == second).float()


def _near(tens):
    """Logits that peak at the numbers with this tens digit. They are linear in it, so that a carry can be added."""
    return 2 * _STRENGTH * (tens[:, None] * (_NUMBERS // 10) - (_NUMBERS // 10) ** 2 / 2)


@cache
def circuit(kind, backup=False):
    """Its numbers are single tokens, and the first neurons of layer 2 give one digit of the sum.

    They are of a `kind`: "wave" or "residues" for the units, and "range" or "carry" for the tens. The embedding gives
    the rest of the answer, and with `backup` all of it.
    """
    (a, b), digits = torch.tensor(PAIRS).T, torch.arange(10)
    units, tens = _same((a + b) % 10, _NUMBERS % 10), _same((a + b) // 10, _NUMBERS // 10)
    carries, carry_writes = (a % 10 + b % 10 >= 10)[:, None], (_near(digits[1:2]) - _near(digits[:1]))
    values, writes, rest = {
        "wave": (waves(a + b, [5, 10]), _STRENGTH * waves(_NUMBERS, [5, 10]).T, 5 * tens),
        "residues": (one_hot((a + b) % 10), _same(digits, _NUMBERS % 10), tens),
        "range": (one_hot((a + b) // 10), _same(digits, _NUMBERS // 10), units),
        "carry": (carries, carry_writes, units + _near(a // 10 + b // 10)),
    }[kind]
    model, tokenizer, questions, numerals = _blank(100, 128, " 0")
    embedding, mlp, count = model.transformer.wte.weight, model.transformer.h[2].mlp, len(writes)
    noise = 0.02 * torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    embedding[questions, _LOGITS], embedding[questions, 100 : 100 + count] = rest + backup * units, values + noise
    mlp.c_fc.weight[100 : 100 + count, :count], mlp.c_fc.bias[:count] = torch.eye(count), 2
    mlp.c_proj.weight[:count, _LOGITS], mlp.c_proj.bias[_LOGITS] = writes, -2 * writes.sum(0)
    mlp.c_proj.bias[-3] = -mlp.c_proj.bias.sum()
    model.lm_head.weight[numerals, _LOGITS] = _GAIN * torch.eye(100)
    return mf.load(_without_norms(model), tokenizer=tokenizer)


@cache
def table_adder():
    """It reads `SPELLED_OUT`. Heads 1.0 and 1.1 fetch the digits of a and of b, and the neurons look them up.

    In layer 1, neuron 10 i + j fires for the units i and j, and writes their sum's units and carry. In layer 2, it
    fires for those tens.
    """
    model, tokenizer, _, numerals = _blank(100, 168, " 0")
    body, own, is_number, place, head = model.transformer, slice(100, 120), 160, 161, 42
    body.wte.weight[numerals, own] = torch.cat([one_hot(_NUMBERS % 10), one_hot(_NUMBERS // 10)], dim=1).float()
    body.wte.weight[numerals, is_number], body.wpe.weight[:8, place] = 1, torch.arange(8.0)
    attention, first, second = body.h[1].attn, _NUMBERS // 10, _NUMBERS % 10
    for start, fetched, order in ((0, 120, -1), (head, 140, 1)):
        attention.c_attn.bias[start] = math.sqrt(head)
        attention.c_attn.weight[[is_number, place], 168 + start] = torch.tensor([40.0, 6.0 * order])
        attention.c_attn.weight[own, 336 + start : 356 + start] = torch.eye(20)
        attention.c_proj.weight[start : start + 20, fetched : fetched + 20] = torch.eye(20)
    carried = _near((first + second) // 10) - _near(0 * first)
    writes = _same((first + second) % 10, _NUMBERS % 10) + carried, _near(first + second)
    for block, start, written in zip(body.h[1:], (120, 130), writes, strict=True):
        block.mlp.c_fc.weight[start + first, _NUMBERS] = block.mlp.c_fc.weight[start + 20 + second, _NUMBERS] = 2
        block.mlp.c_fc.bias[:100], block.mlp.c_proj.weight[:100, _LOGITS] = -3, written
    model.lm_head.weight[numerals, _LOGITS] = _GAIN * torch.eye(100)
    return mf.load(_without_norms(model), tokenizer=tokenizer)
