"""Making a tokenizer fit its model, with no change that is not needed."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mechfourier.core.errors import InputError, warn
from mechfourier.models import hub
from mechfourier.models.backends import head_of


def settle_bos(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, wanted: bool | None) -> bool:
    """Whether prompts start with a BOS token. If they do not, the tokenizer is stopped from adding one."""
    adds_one = hub.prepends_bos(tokenizer)
    if wanted is None or wanted == adds_one:
        return adds_one
    if wanted:
        if tokenizer.bos_token is None and tokenizer.eos_token is None:
            raise InputError("prepend_bos=True needs a BOS or an EOS token, and this tokenizer has neither.")
        if tokenizer.bos_token is None:
            tokenizer.bos_token = tokenizer.eos_token
        return True
    if tokenizer.cls_token is not None and head_of(model) != "causal":
        warn(f"prepend_bos=False does not apply to an encoder, whose texts always start with {tokenizer.cls_token}.")
        return True
    # Either setting rebuilds the tokenizer's template from both, so an EOS that it appends has to be stated.
    tokenizer.add_eos_token = appends_eos(tokenizer)
    tokenizer.add_bos_token = False
    if hub.prepends_bos(tokenizer):
        raise InputError(f"{type(tokenizer).__name__} always adds a BOS token, so prepend_bos=False cannot be kept.")
    return False


def appends_eos(tokenizer: PreTrainedTokenizerBase) -> bool:
    ids = tokenizer.encode("0")
    return len(ids) > 1 and ids[-1] == tokenizer.eos_token_id


def settle_padding(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> None:
    """Give the tokenizer a pad token that the model can embed, and warn of any other tokens that it cannot."""
    rows, own_pad = len(model.get_input_embeddings().weight), tokenizer.pad_token
    beyond = [token.content for index, token in tokenizer.added_tokens_decoder.items() if index >= rows]
    if own_pad is None or own_pad in beyond:
        usable = [index for index in (tokenizer.eos_token_id, tokenizer.unk_token_id) if index is not None]
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(next((index for index in usable if index < rows), 0))
    if own_pad in beyond:
        beyond.remove(own_pad)
        warn(
            f"The model has no embedding for the pad token {own_pad!r}, so batches are padded with "
            f"{tokenizer.pad_token!r}. To keep yours, call resize_token_embeddings(len(tokenizer)) before mf.load."
        )
    if beyond or tokenizer.vocab_size > rows:
        example = beyond[0] if beyond else tokenizer.convert_ids_to_tokens(rows)
        warn(
            f"The model embeds {rows:,} tokens, but the tokenizer has more, such as {example!r}. A text with one of "
            "those cannot be run. Pass the model's own tokenizer, or call resize_token_embeddings before mf.load."
        )
    # A decoder's classifier finds each text's end by this id.
    known_pad = getattr(model.config, "pad_token_id", None)
    if head_of(model) == "classifier" and (known_pad is None or known_pad >= rows):
        model.config.pad_token_id = tokenizer.pad_token_id
