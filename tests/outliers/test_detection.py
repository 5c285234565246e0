import numpy as np
import pytest
import scipy.linalg
import torch
import transformers
from PIL import Image

import mechfourier as mf
from mechfourier.models import families
from mechfourier.outliers.dimensions.deciding import Rises, Rule, further_pieces
from mechfourier.outliers.dimensions.screen import gradient_screen
from mechfourier.outliers.dimensions.zeroing import removal_points
from tests import tiny


@pytest.mark.parametrize("case", ["labels", "no labels", "no head"])
def test_a_planted_outlier_is_found_in_the_layer_where_it_was_planted(case):
    plain, tokenizer = tiny.planted_outlier("" if case == "no head" else "ForSequenceClassification")
    model, data = mf.load(plain, tokenizer=tokenizer), tiny.texts()
    if case == "labels":
        data = mf.data.Labelled(data, mf.evaluate(model, data).predictions)
    found = mf.find_outliers(model, data)
    assert found.table.loc[0, ["dim", "verdict"]].tolist() == [17, "outlier"]
    assert found.dims[0] == 17
    assert found.table["damage"][0] > 3 * found.table["damage"][1]
    assert found.provenance["objective"] == {"labels": "label", "no labels": "divergence", "no head": "distance"}[case]
    by_layer = mf.outliers.layer_damage(model, data, 17, controls=0).table
    assert (by_layer["damage"] > 0.01).tolist() == [False, True, False]


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "roberta", "esm"])
def test_a_random_model_has_no_outlier(family):
    with torch.no_grad():
        found = mf.find_outliers(tiny.loaded(family), tiny.texts(), max_tokens=32, sample=16)
    assert found.dims == []
    assert found.undecided == ([31] if family == "esm" else [])  # It costs 0.08, too near the floor for so few texts.
    assert found.table["verdict"].eq("not one").sum() >= 12 - len(found.undecided)
    assert found.table["role"].eq("control").sum() == 19


@pytest.mark.parametrize(
    ("family", "head", "settings", "pooling"),
    [
        ("gpt2", None, {}, None),
        ("gpt2", "", {}, None),
        ("bert", None, {}, None),
        ("bert", "", {}, None),
        ("bert", "", {}, "mean"),
        ("bert", "ForSequenceClassification", {}, None),
        ("bert", "ForSequenceClassification", {"num_labels": 1}, None),
    ],
)
def test_an_untrained_model_has_no_outlier_whatever_it_is_scored_by(family, head, settings, pooling):
    for seed in range(3):
        plain, tokenizer = tiny.plain(family, head, seed=seed, num_hidden_layers=2, **settings)
        model = mf.load(plain, tokenizer=tokenizer)
        assert mf.find_outliers(model, tiny.texts(), max_tokens=32, pooling=pooling, seed=seed).dims == []


CYCLE = "!#$%&*+-/:;<=>?@"


def mostly_idle(gain_of_first=1):
    """A GPT-2 that is 128 wide, whose last norm passes 8 dimensions alone. They vote for the next letter of a cycle."""
    plain, tokenizer = tiny.plain("gpt2", hidden_size=128, num_hidden_layers=1, tie_word_embeddings=False)
    letters, body = tokenizer.convert_tokens_to_ids(list(CYCLE)), plain.transformer
    codes = torch.tensor(scipy.linalg.hadamard(8), dtype=torch.float32)
    codes = torch.cat([codes, -codes])
    for weight in (body.wte.weight, body.wpe.weight, plain.lm_head.weight, body.ln_f.bias, body.ln_f.weight[8:]):
        weight.data.zero_()
    body.wte.weight.data[letters, :8] = 50 * codes
    plain.lm_head.weight.data[letters, :8] = 0.1 * codes.roll(1, 0)
    plain.lm_head.weight.data[:, 0] *= gain_of_first
    return mf.load(plain, tokenizer=tokenizer)


def test_ordinary_dimensions_are_no_outliers_just_because_the_others_are_idle():
    texts = [(CYCLE * 3)[start : start + 17] for start in range(8)]
    found = mf.find_outliers(mostly_idle(), texts)
    assert (found.table.set_index("dim").loc[range(8), "damage_low"] > 0.1).all()
    assert found.dims == []
    assert "Only 8 of the 128 dimensions are in use" in found.notes[0]
    assert mf.find_outliers(mostly_idle(gain_of_first=12), texts).dims == [0]


@pytest.mark.parametrize("family", ["gpt2", "esm"])
def test_a_model_built_in_inference_mode_gives_the_same_answer_and_stays_as_it_was(family):
    with torch.inference_mode():
        plain, tokenizer = tiny.plain(family)
        model = mf.load(plain, tokenizer=tokenizer)
    weights = list(model.parameters())
    found = mf.find_outliers(model, tiny.texts(), candidates=2)
    with torch.inference_mode():
        usual = mf.find_outliers(tiny.loaded(family), tiny.texts(), candidates=2)
    assert found.table["screen"].tolist() == pytest.approx(usual.table["screen"].tolist(), rel=1e-4)
    assert all(now is before for now, before in zip(model.parameters(), weights, strict=True))


def test_the_screen_is_the_squared_derivative_of_each_sequences_loss():
    plain, tokenizer = tiny.plain("bert")
    model, texts = mf.load(plain, tokenizer=tokenizer, dtype="float64"), tiny.texts(4)
    study, losses = mf.Study(model, texts), []
    for step in (1e-4, -1e-4):
        gate = 1 + step * (torch.arange(64) == 7).double()
        with mf.patched(model, mf.Intervention(lambda x, gate=gate: x * gate, sites="ln2", positions="all")):
            losses.append(mf.evaluate(model, texts).table.eval("loss * scored"))
    screen = gradient_screen(study, removal_points(study.parts)).gradient
    assert screen[7].item() == pytest.approx((((losses[0] - losses[1]) / 2e-4) ** 2).mean(), rel=1e-3)
    assert all(weight.grad is None for weight in model.parameters())


def test_the_weight_rules_alone_are_marked_unconfirmed():
    plain, tokenizer = tiny.plain("bert", num_hidden_layers=6)
    for layer, block in enumerate(plain.bert.encoder.layer):
        norm = block.output.LayerNorm
        norm.weight.data[5] = 4 if layer < 3 else 1
        norm.bias.data[5] = 4 if layer < 3 else 0
        norm.bias.data[9] = -4 if layer > 1 else 0
    found = mf.find_outliers(mf.load(plain, tokenizer=tokenizer))
    assert (found.confirmed, found.dims) == (False, [5, 9])
    assert found.overview()[["both_rule", "either_rule"]].to_numpy().tolist() == [[True, False], [False, True]]
    assert "Unconfirmed" in repr(found)
    for block in plain.bert.encoder.layer:
        block.attention.output.LayerNorm.bias.data[11] = 9
    assert mf.find_outliers(mf.load(plain, tokenizer=tokenizer), norms="ln1").dims == [11]


def test_the_related_criteria_flag_what_they_define():
    plain, tokenizer = tiny.plain("gpt2")
    plain.transformer.wpe.weight.data[0, 7] = 5000  # Huge, but at one position.
    plain.transformer.wpe.weight.data[:, 9] = 30  # Large everywhere.
    table = mf.find_outliers(mf.load(plain, tokenizer=tokenizer), tiny.texts(), candidates=2).table.set_index("dim")
    assert (table.index[table["massive"]].tolist(), table.index[table["emergent"]].tolist()) == ([7], [9])
    assert table["rogue_share"].idxmax() == 9
    assert table["rogue_share"].max() > 0.9


def test_images_and_audio_go_through_the_same_calls(tmp_path):
    rng = np.random.default_rng(0)
    plain, processor = tiny.vit(num_labels=3)
    plain.vit.layernorm.bias.data[17] = 60
    images = [Image.fromarray(rng.integers(0, 256, (20, 24, 3), dtype=np.uint8)) for _ in range(8)]
    model = mf.load(plain, tokenizer=processor)
    assert mf.find_outliers(model, images).dims == [17]
    with pytest.raises(mf.InputError, match="for text"):
        mf.find_outliers(model, images, max_tokens=8)
    labels = torch.arange(8) % 3
    wanted = plain(**processor(images, return_tensors="pt"), labels=labels).loss.item()
    assert mf.evaluate(model, mf.data.Images(images, labels.tolist())).loss == pytest.approx(wanted, rel=1e-4)

    plain, processor = tiny.wav2vec2(tmp_path)
    model, clips = mf.load(plain, tokenizer=processor), [(rng.standard_normal(4000 + 500 * n), 16000) for n in range(4)]
    inputs = processor(clips[0][0], sampling_rate=16000, return_tensors="pt")
    wanted = plain(**inputs, labels=torch.tensor([processor.tokenizer("AB C")["input_ids"]])).loss.item() / 4
    assert mf.evaluate(model, mf.data.Audio(clips[:1], ["ab, c."])).loss == pytest.approx(wanted, rel=1e-4)
    for data in (mf.data.Audio(clips), mf.data.Audio(clips, ["A", "B", "C", "D"])):
        assert mf.find_outliers(model, data, candidates=3).table["screen"].gt(0).all()


def test_a_family_that_is_not_listed_works_as_it_is_and_once_registered(monkeypatch):
    monkeypatch.setattr(families, "_REGISTERED", {})
    tokenizer = tiny.encoder_tokenizer()
    config = transformers.ElectraConfig(
        vocab_size=len(tokenizer), hidden_size=64, embedding_size=64, num_hidden_layers=2, intermediate_size=96
    )
    plain = tiny.randomise(transformers.ElectraModel(config))
    plain.encoder.layer[1].output.LayerNorm.bias.data[17] = 12
    assert mf.find_outliers(mf.load(plain, tokenizer=tokenizer), tiny.texts()).dims == [17]
    paths = {"attention": "attention.self", "attn_proj": "attention.output.dense", "mlp_proj": "output.dense"}
    mf.register_family("electra", mf.Family(blocks="encoder.layers", norms=("a", "b"), **paths))
    with pytest.raises(mf.InputError, match="has no 'layers', only layer"):
        mf.load(plain, tokenizer=tokenizer)
    norms = ("attention.output.LayerNorm", "output.LayerNorm")
    mf.register_family("electra", mf.Family(blocks="encoder.layer", norms=norms, post_norm=True, **paths))
    assert mf.find_outliers(mf.load(plain, tokenizer=tokenizer), tiny.texts()).dims == [17]


@pytest.mark.parametrize("texts", [["The ferry leaves at seven."], ["The ferry leaves."] * 6])
def test_too_little_text_is_refused(texts):
    with pytest.raises(mf.InputError, match="too little"):
        mf.find_outliers(tiny.loaded("bert"), texts)


@pytest.mark.parametrize(
    ("mean", "margin", "verdict", "is_close"),
    [
        (0.5, 0.1, "outlier", False),
        (0.15, 0.1, "outlier", True),
        (0.15, 0.2, "undecided", True),
        (0.08, 0.05, "undecided", True),
        (0.05, 0.04, "not one", False),
    ],
)
def test_a_verdict_follows_from_the_interval(mean, margin, verdict, is_close):
    step = margin / 12.706  # Student's quantile for two pieces.
    rises, rule = Rises(torch.tensor([mean - step, mean + step]), torch.ones(2)), Rule(threshold=0.1, chance=0.01)
    assert (rule.verdict(rises), rule.is_close(rises)) == (verdict, is_close)


def test_all_the_looks_at_more_data_together_err_upwards_less_than_one_time_in_twenty():
    noise, sizes = torch.randn(1000, 64, generator=torch.Generator().manual_seed(0)), [8, 16, 32, 64]

    def errors(widened):
        looks = [[Rises(own[:n], torch.ones(n), look * widened) for look, n in enumerate(sizes)] for own in noise]
        return np.mean([any(rises.damage[1] > 0 for rises in own) for own in looks])

    assert errors(widened=True) <= 0.05 < errors(widened=False)


def test_more_data_never_repeats_a_piece():
    first, wider = (mf.Study(tiny.loaded("bert"), tiny.texts(), sample=size, max_tokens=8) for size in (5, 35))
    lots = [first, *further_pieces(first, wider, 35)]
    assert [len(lot) for lot in lots] == [5, 5, 10, 15]
    assert (
        len({(example, *ids) for lot in lots for example, ids in zip(lot.examples, lot.token_ids, strict=True)}) == 35
    )


def test_only_a_close_case_gets_more_data_and_without_any_it_is_called_undecided():
    plain, tokenizer = tiny.planted_outlier("")
    model, texts = mf.load(plain, tokenizer=tokenizer), [text[:40] for text in tiny.texts(16)]

    def find(**options):
        found = mf.find_outliers(model, texts, candidates=2, sample=4, **options)
        return found, found.table.set_index("dim")

    clear = find()[1]
    assert clear["pieces"].max() == 4
    just_above = (clear.loc[17, "damage"] + clear.loc[17, "damage_high"]) / 2
    found, table = find(floor=just_above, max_sample=4)
    assert (found.dims, found.undecided) == ([], [17])
    assert "No outlier is confirmed" in found.summary()
    assert "Undecided: 17" in found.summary()
    with mf.patched(model, mf.zero_dims(17)):
        on_all = mf.evaluate(model, texts).loss
    table = find(floor=on_all)[1]
    assert table["pieces"][table["pieces"] > 4].to_dict() == {17: 16}
    assert table.loc[17, "damage"] == pytest.approx(on_all, rel=1e-5)


def test_a_dimension_that_is_clearly_harmless_on_a_quarter_of_the_text_is_spared_the_rest():
    plain, tokenizer = tiny.plain("gpt2", tie_word_embeddings=False)
    plain.transformer.ln_f.bias.data[17] = 20
    model, texts = mf.load(plain, tokenizer=tokenizer), [text[:60] for text in mf.sample_texts()[:24]]
    found = mf.find_outliers(model, texts, floor=0.1)
    table, intact = found.table.set_index("dim"), mf.evaluate(model, texts).loss
    assert found.provenance["intact_loss"] == pytest.approx(intact, rel=1e-6)
    assert table["pieces"][table["pieces"] > 8].to_dict() == {17: 24}
    with mf.patched(model, mf.zero_dims(17)):
        assert table.loc[17, "damage"] == pytest.approx(mf.evaluate(model, texts).loss - intact, rel=1e-4)


def test_the_units_of_a_score_change_no_verdict():
    found = []
    for scale in (1e-3, 1e3):
        plain, tokenizer = tiny.plain("bert", "ForSequenceClassification", num_labels=1)
        plain.bert.encoder.layer[2].output.LayerNorm.bias.data[17] = 30
        for weight in plain.classifier.parameters():
            weight.data *= scale
        found.append(mf.find_outliers(mf.load(plain, tokenizer=tokenizer), tiny.texts(6), candidates=3))
    scores = [plain(**tokenizer(text, return_tensors="pt")).logits.item() for text in tiny.texts(6)]
    assert found[0].dims == found[1].dims
    assert found[0].dims[0] == 17
    assert found[1].provenance["floor"] == pytest.approx(0.1 * np.var(scores), rel=1e-2)


def test_a_gradient_that_overflows_gives_no_verdict():
    plain, tokenizer = tiny.plain("bert", "ForSequenceClassification", num_labels=1)
    prices = mf.data.Labelled(tiny.texts(4), [100_000.5, 200_000.5, 300_000.5, 400_000.5])
    with pytest.raises(mf.InputError, match=r"gradient .* not finite.*fp16"):
        mf.find_outliers(mf.load(plain, tokenizer=tokenizer, dtype="float16"), prices, candidates=2)


def test_a_gain_that_is_not_finite_gives_no_verdict_from_the_weights():
    plain, tokenizer = tiny.plain("bert")
    model = mf.load(plain, tokenizer=tokenizer)
    model.original_model.bert.encoder.layer[1].output.LayerNorm.weight.data[3] = torch.nan
    with pytest.raises(mf.InputError, match=r"not finite .* layer 1"):
        mf.find_outliers(model)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, {"floor": 0.2}, "needs data"),
        (None, {"sample": 8}, "needs data"),
        (None, {"sigma": float("nan")}, "number of at least 0"),
        (tiny.texts(), {"floor": float("nan")}, "number of at least 0"),
        (tiny.texts(), {"candidates": 10**6}, "too large"),
        (tiny.texts(), {"controls": 10**6}, "too large"),
        (tiny.texts(), {"max_sample": 8}, "at least 32"),
    ],
)
def test_a_wrong_option_is_refused(data, options, message):
    with pytest.raises(mf.InputError, match=message):
        mf.find_outliers(tiny.loaded("bert"), data, **options)
