"""`mf.activations` against `run_with_cache`, one example at a time."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import mechfourier as mf
from mechfourier.data.labelled import Labelled
from mechfourier.models import devices
from tests import tiny

HOOKS = {
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "resid": "hook_resid_post",
    "head": "attn.hook_z",
    "neuron": "mlp.hook_post",
}


def alone(model, ids):
    cache = model.run_with_cache(torch.as_tensor(ids)[None])[1]
    states = {(site, layer): cache[f"blocks.{layer}.{name}"][0] for site, name in HOOKS.items() for layer in range(3)}
    return states | {"embed": cache["blocks.0.hook_resid_pre"][0]}


def token_rows(model, problems):
    batch = problems.encode(model)
    return [tokens[real.bool()] for tokens, real in zip(batch.tokens, batch.attention_mask, strict=True)]


@pytest.mark.parametrize("make", [tiny.loaded, tiny.rehooked])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_ragged_prompts_give_what_run_with_cache_does(make, family):
    model, problems = make(family), tiny.problems(14).with_examples(tiny.problems(1))
    rows = token_rows(model, problems)
    caches = [alone(model, ids) for ids in rows]
    assert len({len(ids) for ids in rows}) > 1
    for positions in ("last", "all", [1, -2], "a", ["a", "b"]):
        with mf.options(batch_tokens=60):
            acts = mf.activations(model, problems, sites=[*HOOKS, "embed"], positions=positions)
        places = list(zip(acts.index["example"], acts.index["position"], strict=True))
        for key in caches[0]:
            wanted = torch.stack([caches[example][key][position] for example, position in places])
            torch.testing.assert_close(acts[key], wanted, atol=1e-4, rtol=1e-4)
        assert acts.index["token_id"].tolist() == [int(rows[example][position]) for example, position in places]
        if positions == "last":
            assert places == [(example, len(ids) - 1) for example, ids in enumerate(rows)]
        elif positions == "all":
            assert places == [(example, place) for example, ids in enumerate(rows) for place in range(len(ids))]
        elif positions == [1, -2]:
            assert places == [(example, place) for example, ids in enumerate(rows) for place in (1, len(ids) - 2)]


@pytest.mark.parametrize("prepend_bos", [False, True])
def test_an_operand_is_read_at_its_own_last_token(prepend_bos):
    plain, tokenizer = tiny.plain("gpt2", tokenizer=tiny.decoder_tokenizer(numbers=10, spaced=0))
    model = mf.load(plain, tokenizer=tokenizer, prepend_bos=prepend_bos)
    task = mf.make_task(lambda a, b: a + b, "7: {b} after {a} is", operands=[7, 12, 127, 300, 45])
    problems = task.train.with_examples(task.test)
    for name, column, tail in (("a", 0, " is"), ("b", 1, " after")):
        index = mf.activations(model, problems, layers=0, positions=name).index
        for ids, position, pair in zip(token_rows(model, problems), index["position"], problems.operands, strict=True):
            assert tokenizer.decode(ids[: position + 1]).endswith(f" {pair[column]}")
            assert tokenizer.decode(ids[position + 1 :]).startswith(tail)
            assert "\n" not in tokenizer.decode(ids[position:])


def test_operands_from_a_file_are_found_or_refused():
    model = tiny.loaded("gpt2")
    table = pd.DataFrame({"prompt": ["take 13 and 3:", "5 and 5:"], "answer": [16, 10], "a": [3, 5], "b": [13, 5]})
    index = mf.activations(model, mf.read_problems(table), positions="a").index
    assert index["token"].tolist() == [" 3", "5"]
    with pytest.raises(mf.InputError, match="exactly once"):
        mf.activations(model, mf.Problems(["3: 3 and 4"], [7], operands=[(3, 4)]), positions="a")
    with pytest.raises(mf.InputError, match="know their operands"):
        mf.activations(model, mf.Problems(["3 and 4"], [7]), positions="b")


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_texts_give_the_hidden_states_of_plain_hugging_face(family):
    (plain, model), texts = tiny.pair(family), [text[: 30 + 11 * row] for row, text in enumerate(tiny.texts(4))]
    acts = mf.activations(model, texts, sites=["embed", "resid"], layers=1, positions="all")
    encoded = [torch.tensor([model.tokenizer.encode(text, add_special_tokens=family == "bert")]) for text in texts]
    hidden = [plain(ids, output_hidden_states=True).hidden_states for ids in encoded]
    for key, layer in (("embed", 0), (("resid", 1), 2)):
        torch.testing.assert_close(acts[key], torch.cat([own[layer][0] for own in hidden]), atol=1e-4, rtol=1e-4)
    assert acts.index["token_id"].tolist() == torch.cat(encoded, dim=1)[0].tolist()


def test_images_are_read_patch_by_patch():
    plain, processor = tiny.vit()
    images = [Image.fromarray(np.random.default_rng(n).integers(0, 256, (16, 16, 3), dtype=np.uint8)) for n in range(3)]
    acts = mf.activations(mf.load(plain, tokenizer=processor), images, layers=0, positions=[0, 5])
    wanted = plain(**processor(images, return_tensors="pt"), output_hidden_states=True).hidden_states[1][:, [0, 5]]
    torch.testing.assert_close(acts["resid", 0], wanted.flatten(0, 1), atol=1e-4, rtol=1e-4)
    assert acts.index["example"].tolist() == [0, 0, 1, 1, 2, 2]


def test_a_model_with_no_tokenizer_is_read_and_scored():
    model, tokens = tiny.toy(), torch.cartesian_prod(torch.arange(11), torch.arange(4), torch.tensor([11]))
    problems = mf.Problems.from_tokens(tokens, tokens[:, :2].sum(1) % 11, operand_positions=(0, 1))
    logits, cache = model.run_with_cache(tokens)
    acts = mf.activations(model, problems, sites="neuron", layers=1, positions="b")
    torch.testing.assert_close(acts["neuron", 1], cache["blocks.1.mlp.hook_post"][:, 1], atol=1e-4, rtol=1e-4)
    assert mf.evaluate(model, problems).predictions == logits[:, -1].argmax(-1).tolist()


def test_what_was_not_read_is_explained():
    acts = mf.activations(tiny.loaded("gpt2"), tiny.problems(2), layers=[1])
    assert ("resid", 1) in acts
    assert ("resid", 0) not in acts
    with pytest.raises(mf.InputError, match=r"layers \[1\]"):
        acts["resid", 0]


def test_a_classifier_is_read_on_a_pair_with_both_its_segments():
    plain, tokenizer = tiny.plain("bert", "ForSequenceClassification", num_labels=2)
    pairs = Labelled(["total of 3"], [1], ["sum of 4"])
    found = mf.activations(mf.load(plain, tokenizer=tokenizer), pairs, layers=2, positions="all")["resid", 2]
    wanted = plain.bert(**tokenizer("total of 3", "sum of 4", return_tensors="pt")).last_hidden_state[0]
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


def test_texts_that_give_no_row_are_pointed_out():
    with pytest.warns(mf.MechFourierWarning, match="2 texts have no tokens"):
        found = mf.activations(tiny.loaded("gpt2"), ["", "Total of 3", " "])
    assert found.index["example"].tolist() == [1]


def test_a_key_or_data_of_the_wrong_kind_is_shown_the_right_one():
    model = tiny.loaded("gpt2")
    found = mf.activations(model, tiny.problems(2), layers=1)
    for key in ("resid", ("resid", [1]), ["resid", 1]):
        with pytest.raises(mf.InputError, match=r"as in acts\['resid', 1\]"):
            found[key]
    with pytest.raises(mf.InputError, match="must be a list of token ids"):
        mf.activations(model, torch.tensor([[1.5, 2, 3]]))


def test_activations_that_cannot_fit_are_refused_before_the_model_runs(monkeypatch):
    model, texts = tiny.loaded("gpt2"), tiny.texts(4)
    size = sum(x.nbytes for x in mf.activations(model, texts, positions="all").values())
    monkeypatch.setattr(devices, "free_memory", lambda _: size)
    mf.activations(model, texts, positions="all")
    monkeypatch.setattr(devices, "free_memory", lambda _: size - 1)
    monkeypatch.setattr(type(model), "forward", None)
    with pytest.raises(mf.InputError, match="Read fewer layers="):
        mf.activations(model, texts, positions="all")
