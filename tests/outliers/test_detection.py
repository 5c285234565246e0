import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import mechfourier as mf
from mechfourier.engine.samples import Samples
from mechfourier.models import families
from mechfourier.models.backends import backend_of
from mechfourier.outliers.dimensions.screen import gradient_screen
from mechfourier.outliers.dimensions.zeroing import removal_points
from tests import tiny


@pytest.mark.both_versions
@pytest.mark.parametrize("case", ["labels", "no labels", "no head"])
def test_a_planted_outlier_is_found_in_the_layer_where_it_was_planted(case):
    plain, tokenizer = tiny.planted_outlier("" if case == "no head" else "ForSequenceClassification")
    model, data = mf.load(plain, tokenizer=tokenizer), tiny.texts()
    if case == "labels":
        data = mf.data.Labelled(data, mf.evaluate(model, data).predictions)
    found = mf.find_outliers(model, data)
    assert found.dims[0] == 17
    assert found.table["damage"][0] > 3 * found.table["damage"][1]
    assert found.provenance["objective"] == {"labels": "label", "no labels": "divergence", "no head": "distance"}[case]
    by_layer = mf.outliers.layer_damage(model, data, 17).table.query("removed == '17'")
    assert (by_layer["damage"] > 0.01).tolist() == [False, True, False]


@pytest.mark.both_versions
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "roberta", "esm"])
def test_a_random_model_has_no_outlier(family):
    with torch.no_grad():
        found = mf.find_outliers(tiny.loaded(family), tiny.texts())
    assert found.dims == []
    assert found.table["damage"].notna().sum() >= 24


def test_the_screen_is_the_squared_derivative_of_each_sequences_loss():
    plain, tokenizer = tiny.plain("bert")
    model, texts = mf.load(plain, tokenizer=tokenizer, dtype="float64"), tiny.texts(4)
    backend, losses = backend_of(model), []
    for step in (1e-4, -1e-4):
        gate = 1 + step * (torch.arange(64) == 7).double()
        with mf.patched(model, mf.Intervention(lambda x, gate=gate: x * gate, sites="ln2", positions="all")):
            losses.append(mf.evaluate(model, texts).table["loss"])
    screen = gradient_screen(Samples(backend, texts), removal_points(backend)).gradient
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


def test_the_related_criteria_flag_what_they_define():
    plain, tokenizer = tiny.plain("gpt2")
    plain.transformer.wpe.weight.data[0, 7] = 5000  # Huge, but at one position.
    plain.transformer.wpe.weight.data[:, 9] = 30  # Large everywhere.
    table = mf.find_outliers(mf.load(plain, tokenizer=tokenizer), tiny.texts()).table.set_index("dim")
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


def test_a_family_that_is_not_listed_works_once_registered(monkeypatch):
    monkeypatch.setattr(families, "_REGISTERED", {})
    tokenizer = tiny.encoder_tokenizer()
    config = transformers.ElectraConfig(
        vocab_size=len(tokenizer), hidden_size=64, embedding_size=64, num_hidden_layers=2, intermediate_size=96
    )
    plain = tiny.randomise(transformers.ElectraModel(config))
    plain.encoder.layer[1].output.LayerNorm.bias.data[17] = 12
    with pytest.raises(mf.InputError, match=r"register_family\('electra'"):
        mf.load(plain, tokenizer=tokenizer)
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
