"""A patch's source is run as its target is, and positions find the tokens that were meant."""

import pytest
import torch

import mechfourier as mf
from tests import scripted, tiny
from tests.engine.test_shortcuts import tokens_run

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot do this task")
LAST_STATE = {"sites": "resid", "layers": 2}


def sums(pairs):
    return mf.Problems([f"{a} + {b} give" for a, b in pairs], map(sum, pairs), operands=pairs)


OURS, THEIRS = sums([(12, 11), (35, 40), (70, 19), (28, 63)]), sums([(45, 11), (81, 27), (13, -50), (99, 10)])


def test_a_patch_of_the_whole_last_state_writes_all_that_the_source_does():
    model = scripted.pair()[1]
    wanted = mf.evaluate(model, mf.Problems(THEIRS.prompts, OURS.answers)).table
    with mf.patched(model, mf.patch_from(THEIRS, **LAST_STATE)):
        found = mf.evaluate(model, OURS).table
    assert found["output"].tolist() == wanted["output"].tolist() != mf.evaluate(model, OURS).table["output"].tolist()
    assert found["output"].str.len().max() > 2
    assert found["loss"].tolist() == pytest.approx(wanted["loss"].tolist(), rel=1e-4)


def test_the_users_own_calls_get_the_sources_whole_answer_too():
    model = scripted.writing(["a", " ", "2", "3"], ["b", "5", "6"])
    ours, theirs = mf.Problems(["a"], [23]), mf.Problems(["b"], [56])
    with mf.patched(model, mf.patch_from(theirs, sites="resid")):
        assert mf.evaluate(model, ours).predictions == [56]
    with mf.patched(model, mf.patch_from(ours, sites="resid")):
        if hasattr(model, "generate"):  # TransformerLens 3 does not take a model of this shape.
            assert model.generate("b", max_new_tokens=4, do_sample=False, verbose=False) == "b 23\n"
        assert model.tokenizer.decode(model(theirs.encode(model).tokens)[0, -1].argmax()) == "2"
    with pytest.raises(mf.InputError, match="part of an answer"):
        mf.sweep(model, ours, {"patch": mf.patch_from(mf.activations(model, theirs), sites="resid")})


def test_a_source_with_words_for_answers_gets_no_space():
    model, names = scripted.writing(["a", " Mary"], ["b", " John"], [" ", "1"]), [" Mary", " John"]
    ours, theirs = mf.Problems(["a", "b"], [0, 1]), mf.Problems(["b", "a"], [1, 0])
    states = mf.activations(model, theirs)
    assert states.index["token"].tolist() == ["b", "a"]
    for source in (theirs, states):
        with mf.patched(model, mf.patch_from(source, sites="resid")):
            assert mf.evaluate(model, ours, numbers=names).table["output"].tolist() == [" John", " Mary"]


@pytest.mark.parametrize("positions", ["last", "all", ["a", -2]])
def test_problems_patched_from_themselves_do_not_change(positions):
    model = scripted.pair()[1]
    with mf.patched(model, mf.patch_from(THEIRS, positions=positions)):
        found = mf.evaluate(model, THEIRS).table
    wanted = mf.evaluate(model, THEIRS).table
    assert found["output"].tolist() == wanted["output"].tolist()
    assert found["loss"].tolist() == pytest.approx(wanted["loss"].tolist(), rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
@pytest.mark.parametrize("options", [{}, {"max_tokens": 16}, {"max_tokens": 16, "sample": 3}])
def test_texts_patched_from_themselves_do_not_change_however_they_are_cut_and_masked(family, options):
    model, texts = tiny.loaded(family), [text[:100] for text in tiny.texts(5)]
    patches = {"all": mf.patch_from(texts, positions="all"), "some": mf.patch_from(texts, positions=[1, -2])}
    table = mf.sweep(model, texts, patches, controls=0, **options).table
    assert table["damage"].tolist() == pytest.approx([0, 0, 0], abs=1e-5)


def test_each_piece_of_a_text_gets_the_same_piece_of_its_source():
    model, rows = tiny.loaded("gpt2"), torch.randint(1, 99, [2, 3, 31], generator=torch.Generator().manual_seed(0))
    wanted = mf.evaluate(model, rows[1], max_tokens=8).predictions
    with mf.patched(model, mf.patch_from(rows[1], positions="all", **LAST_STATE)):
        assert mf.evaluate(model, rows[0], max_tokens=8).predictions == wanted
        with pytest.raises(mf.InputError, match="its source makes 5"):
            mf.evaluate(model, rows[0, :, :9], max_tokens=8)


def test_a_patch_of_an_operand_takes_all_its_tokens():
    model, source = scripted.pair()[1], sums([(45, 11), (81, 40), (13, 19), (99, 63)])
    wanted = mf.evaluate(model, mf.Problems(source.prompts, OURS.answers)).loss
    with mf.patched(model, mf.patch_from(source, sites="embed", positions="a")):
        assert mf.evaluate(model, OURS).loss == pytest.approx(wanted, rel=1e-5)
        with pytest.raises(mf.InputError, match="position 'a' row 1 has 1 and its source 2"):
            mf.evaluate(model, sums([(12, 11), (5, 40), (70, 19), (28, 63)]))


@pytest.mark.parametrize(("data", "source"), [(OURS, OURS[::-1]), (OURS.prompts, OURS.prompts[::-1])])
def test_many_patches_run_their_source_once(data, source):
    model = scripted.pair()[1]
    if isinstance(data, mf.Problems):
        data, source = data.at_digit(1), source.at_digit(1)

    def work(count):
        heads = {n: mf.patch_from(source, sites="head", layers=2, units=n, positions="all") for n in range(count)}
        return tokens_run(model, lambda: mf.sweep(model, data, heads, controls=0))

    work(4)  # Past the check of the shortcuts.
    assert work(4) == work(2)


def flipped(plain, ids, places):
    def flip(_module, _args, x):
        return x.index_copy(1, torch.tensor(places, dtype=torch.long), -x[:, places])

    with plain.model.layers[0].mlp.register_forward_hook(flip):
        return plain(torch.tensor([ids])).logits[0, -1]


def test_positions_may_differ_by_row_or_be_named():
    plain, model = scripted.pair()
    prompts, places = ["a New York to", "Anna Ann Bob to", "x Bob Mary to"], [[1, 2], [4], [1]]
    problems = mf.Problems(prompts, [" Ann"] * 3, spans={"who": ["New York", "Ann", (2, 5)]})
    rows, (answer,) = model.tokenizer(prompts)["input_ids"], model.tokenizer.encode(" Ann")
    wanted = [-flipped(plain, *pair).log_softmax(-1)[answer].item() for pair in zip(rows, places, strict=True)]
    for positions in (places, "who", [[1, -2], [-3], [1]]):
        flip = mf.Intervention(torch.neg, sites="mlp", layers=0, positions=positions)
        with mf.patched(model, flip):
            assert mf.evaluate(model, problems).table["loss"].tolist() == pytest.approx(wanted, rel=1e-4)
        for data in [problems] if positions == "who" else [problems, prompts]:
            index = mf.activations(model, data, layers=0, positions=positions).index
            assert index.groupby("example")["position"].agg(list).tolist() == places
    with mf.patched(model, flip):
        torch.testing.assert_close(model(prompts)[1, 6], flipped(plain, rows[1], [4]), atol=1e-4, rtol=1e-4)
    for positions, message in (([[1], [2]], "each of 2 rows"), ([[1], 2], "nested in part"), ("what", "'who'")):
        with pytest.raises(mf.InputError, match=message):
            mf.activations(model, problems, positions=positions)


@pytest.mark.parametrize("make", [tiny.loaded, tiny.rehooked])
@pytest.mark.parametrize("side", ["left", "right"])
def test_exported_hooks_find_the_end_of_each_row_of_a_padded_batch(make, side):
    model, problems = make("llama"), tiny.problems(8)
    flip, batch = mf.Intervention(torch.neg, sites="mlp", layers=0), problems.encode(model, padding_side=side)
    mask, hooks = batch.attention_mask, flip.hooks(model)
    calls = [
        (batch.tokens, {"attention_mask": mask}),
        (batch.tokens.masked_fill(mask == 0, 5), {"attention_mask": mask}),
    ]
    for given, more in calls + [(batch.tokens, {}), (problems.prompts, {})] * (side == "right"):
        found = model.run_with_hooks(given, fwd_hooks=hooks, **more)
        for row, real in enumerate(mask.bool()):
            with mf.patched(model, flip):
                alone = model(batch.tokens[row, real][None])[0]
            torch.testing.assert_close(found[row, real], alone, atol=1e-4, rtol=1e-4)
