"""A byte-level tokenizer like SmolLM2's, and a model whose next token follows from its last by a table."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mechfourier as mf
from tests import tiny

WORDS = [" -", ":-", " Ann", " Bob", " Mary", " John", " New", " York", " to"]
TEMPLATE = (
    "<s>{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{{ mood }}{% endif %}"
)


def tokenizer():
    """It writes digit by digit. The space before a digit is a token, but it merges with a minus sign."""
    pieces, merges = ["<end>", "<s>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet())], []
    for word in (word.replace(" ", "Ġ") for word in WORDS):
        for end in range(2, len(word) + 1):
            if word[:end] not in pieces:
                pieces.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    core = Tokenizer(models.BPE({piece: place for place, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(pieces[:3])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<end>", chat_template=TEMPLATE
    )


@cache
def pair(prepend_bos=False):
    """An untrained model that mostly writes digits, as plain Hugging Face and loaded."""
    plain, own = tiny.plain("llama", tokenizer=tokenizer(), tie_word_embeddings=False)
    likely = [own.encode(text)[0] for text in [*"0123456789 \n", " -"]]
    plain.lm_head.weight.data[likely] *= 8
    return plain, mf.load(plain, tokenizer=own, prepend_bos=prepend_bos)


def writing(*chains, own=None, margin=10.0):
    """A model that follows each token of these lists with the next one, and any other token with a newline."""
    own = own or tokenizer()
    size = len(own)
    changes = {"hidden_size": size, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    plain, _ = tiny.plain("llama", tokenizer=own, tie_word_embeddings=False, **changes)
    for name, weight in plain.requires_grad_(False).named_parameters():
        weight.fill_(size**-0.5 if "norm" in name else 0)
    following = torch.full([size], own.encode("\n")[0])
    for chain in chains:
        ids = torch.tensor([own.encode(text)[0] for text in chain])
        following[ids[:-1]] = ids[1:]
    plain.model.embed_tokens.weight.copy_(100 * torch.eye(size))
    plain.lm_head.weight[following, range(size)] = margin
    return mf.load(plain, tokenizer=own)
