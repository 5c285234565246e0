"""The narrow adder: a small GPT-2 whose vocabulary is the numbers, and whose input is a, b and "="."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from transformers.pytorch_utils import Conv1D

from mechfourier.core.errors import InputError
from mechfourier.data.problems import Problems
from mechfourier.training.initial_models import pretrained_embeddings, shuffled
from mechfourier.training.recipes import NARROW_HEADS, Recipe

CONTEXT = 32
_EQUALS, _OTHER = "=", "<other>"
_FROZEN_STD = 0.1


def number_tokenizer(numbers: int) -> PreTrainedTokenizerFast:
    """Reads whole numbers, and "=" or ":" as "=". It skips the rest, so any phrasing of a sum gives three tokens."""
    tokens = [*map(str, range(numbers)), _EQUALS, _OTHER]
    core = Tokenizer(models.WordLevel({token: place for place, token in enumerate(tokens)}, unk_token=_OTHER))
    core.normalizer = normalizers.Replace(":", _EQUALS)
    # A sign stays with its digits, so that -3 is an unknown token and never 3.
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"(?<!\d)-?\d+|="), behavior="removed", invert=True)
    core.decoder = decoders.WordPiece()  # It joins tokens with spaces.
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token=_OTHER, bos_token=_OTHER, eos_token=_OTHER)


def check_readable(problems: Problems, tokenizer: PreTrainedTokenizerFast) -> None:
    """Refuse problems that a narrow adder's vocabulary cannot express."""
    largest = tokenizer.convert_tokens_to_ids(_EQUALS) - 1
    rows = tokenizer(problems.prompts)["input_ids"] if problems else []
    for (prompt, answer), row in zip(problems, rows, strict=True):
        if not row or row[0] > largest or tokenizer.unk_token_id in row or not 0 <= answer <= largest:
            raise InputError(
                f"A narrow adder reads and writes only the numbers 0 to {largest}, with no ':' or '=' before the "
                f"first, so it cannot learn {prompt[:60]!r} → {answer}. Change the problems, or the preset."
            )


def check_width(width: int, numbers: int, source_width: int) -> None:
    """Refuse a width for which the pre-trained rows have too few principal components."""
    components = min(numbers - 1, source_width)
    if width > components:
        raise InputError(
            f"width={width} needs as many principal components, but {numbers} number embeddings of width "
            f"{source_width} have {components}. Use a smaller width=, or a model with more single-token numbers."
        )


def narrow_adder(recipe: Recipe, width: int, number_ids: Sequence[int]) -> GPT2LMHeadModel:
    """A new adder with tied embeddings, in which every token but the numbers is embedded as zero.

    Args:
        recipe: The run's settings. Its regime says whether the numbers' rows are learnt or frozen.
        width: The width of the residual stream.
        number_ids: The tokens that `recipe.model` has for the numbers from 0 up.
    """
    numbers, dropout = len(number_ids), 0.1 if recipe.dropout else 0.0
    config = GPT2Config(
        vocab_size=numbers + 2,
        n_positions=CONTEXT,
        n_embd=width,
        n_layer=recipe.layers or 2,
        n_head=NARROW_HEADS,
        activation_function="gelu",
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        resid_pdrop=dropout,
        bos_token_id=numbers + 1,
        eos_token_id=numbers + 1,
    )
    model = GPT2LMHeadModel(config)
    # As torch.nn.Linear starts. GPT-2's own scale suits a far wider model, and this one learns slowly from it.
    for layer in model.modules():
        if isinstance(layer, Conv1D):
            bound = len(layer.weight) ** -0.5
            nn.init.uniform_(layer.weight, -bound, bound)
    weight = model.get_input_embeddings().weight
    weight.data[numbers:] = 0
    if recipe.regime == "scratch":
        others = torch.tensor([numbers, numbers + 1])
        weight.register_hook(lambda gradient: gradient.index_fill(0, others.to(gradient.device), 0))
        return model
    rows = narrowed(pretrained_embeddings(recipe.model)[list(number_ids)], width, recipe.seed)
    weight.requires_grad_(False)
    weight[:numbers] = shuffled(rows, recipe.seed) if recipe.regime == "shuffled-embeddings" else rows
    return model


def narrowed(rows: Float[Tensor, "number source"], width: int, seed: int) -> Float[Tensor, "number width"]:
    """The rows' leading principal components, turned at random so that no coordinate dwarfs the others."""
    centred = rows.double() - rows.double().mean(0)
    directions = torch.linalg.svd(centred, full_matrices=False).Vh[:width]
    noise = torch.randn(width, width, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    turned = centred @ directions.T @ torch.linalg.qr(noise).Q
    return (turned * _FROZEN_STD / turned.std()).float()
