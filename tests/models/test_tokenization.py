"""The loaded model's special tokens are as the user meant."""

import pytest
import torch
import transformers
from tokenizers import processors

import mechfourier as mf
from tests import tiny


@pytest.mark.parametrize("prepend_bos", [None, False, True])
@pytest.mark.parametrize("tokenizer_adds_one", [False, True])
def test_the_tokenizer_and_the_model_agree_on_bos(tokenizer_adds_one, prepend_bos):
    plain, tokenizer = tiny.plain("gpt2", tokenizer=tiny.decoder_tokenizer(bos=tokenizer_adds_one))
    as_given, bare = tokenizer.encode("1+2"), tokenizer.encode("1+2", add_special_tokens=False)
    model = mf.load(plain, tokenizer=tokenizer, prepend_bos=prepend_bos)
    is_on = tokenizer_adds_one if prepend_bos is None else prepend_bos
    wanted = [tokenizer.bos_token_id, *bare] if is_on else bare
    assert model.cfg.default_prepend_bos == is_on
    assert model.tokenizer.encode("1+2") == (as_given if is_on else bare)
    assert model.to_tokens("1+2").tolist() == [wanted]
    assert model.to_tokens("1+2", prepend_bos=True).tolist() == [[tokenizer.bos_token_id, *bare]]
    torch.testing.assert_close(model("1+2"), plain(torch.tensor([wanted])).logits, atol=1e-4, rtol=1e-4)
    assert (tokenizer.encode("1+2"), tokenizer.pad_token) == (as_given, None)


def test_turning_bos_off_keeps_the_eos():
    plain, tokenizer = tiny.plain("gpt2")
    bare = tokenizer.encode("1+2")
    template = processors.TemplateProcessing(single="<end> $A <end>", special_tokens=[("<end>", 0)])
    tokenizer.backend_tokenizer.post_processor = template
    assert mf.load(plain, tokenizer=tokenizer, prepend_bos=False).tokenizer.encode("1+2") == [*bare, 0]


def test_an_encoder_keeps_its_own_special_tokens_and_gains_none():
    plain, tokenizer = tiny.plain("bert")
    with pytest.warns(UserWarning, match="does not apply to an encoder"):
        model = mf.load(plain, tokenizer=tokenizer, prepend_bos=False)
    assert model.tokenizer.special_tokens_map == tokenizer.special_tokens_map
    assert model.tokenizer.get_vocab() == tokenizer.get_vocab()
    wanted = plain(**tokenizer("1 + 2", return_tensors="pt")).logits
    torch.testing.assert_close(model("1 + 2"), wanted, atol=1e-4, rtol=1e-4)


def test_a_saved_roberta_tokenizer_keeps_its_closing_token(tmp_path):
    plain, tokenizer = tiny.plain("roberta")
    tokenizer.bos_token, tokenizer.eos_token = "[CLS]", "[SEP]"
    tokenizer.save_pretrained(tmp_path)
    model = mf.load(plain, tokenizer=transformers.AutoTokenizer.from_pretrained(tmp_path))
    assert model.tokenizer("1", "2")["input_ids"] == tokenizer("1", "2")["input_ids"]
    wanted = plain(torch.tensor([tokenizer.encode("1 + 2")])).logits
    torch.testing.assert_close(model("1 + 2"), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("head", ["ForCausalLM", "ForSequenceClassification"])
def test_a_pad_token_that_was_added_without_resizing_is_replaced(head):
    plain, tokenizer = tiny.plain("gpt2", head)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    plain.config.pad_token_id = tokenizer.pad_token_id
    with pytest.warns(UserWarning, match=r"no embedding for the pad token '\[PAD\]'"):
        model = mf.load(plain, tokenizer=tokenizer)
    wanted = plain(torch.tensor([tokenizer.encode("1+2")])).logits[0]
    torch.testing.assert_close(model(["1+2", "1+2+3+4"])[0, : len(wanted)], wanted, atol=1e-4, rtol=1e-4)
    assert tokenizer.pad_token == "[PAD]"


def test_tokens_that_the_user_added_survive_with_a_warning_if_the_model_lacks_them(tmp_path):
    plain, tokenizer = tiny.plain("gpt2")
    tokenizer.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<mine>"])
    with pytest.warns(UserWarning, match="has more, such as '<mine>'"):
        assert "<mine>" in mf.load(plain, tokenizer=tokenizer).tokenizer.get_vocab()
