"""Against reference values computed with plain Hugging Face on other paragraphs."""

import pytest
import torch

import mechfourier as mf

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def roberta():
    return mf.load("FacebookAI/roberta-base", device="cpu")


def test_bert_has_exactly_its_two_outliers(bert):
    assert mf.find_outliers(bert, mf.sample_texts()[:12], candidates=3).dims == [308, 381]
    rules = mf.outliers.norm_weights(bert).rules.set_index("dim")
    assert rules["both_layers"][rules["both_rule"]].to_dict() == {308: 8, 381: 7, 92: 6}


def test_gpt2s_worst_outliers_are_266_and_64():
    model, texts = mf.load("openai-community/gpt2", device="cpu"), mf.sample_texts()[:8]
    assert {266, 64} <= set(mf.find_outliers(model, texts, candidates=4, controls=2).dims)


@pytest.mark.both_versions
def test_bert_is_called_with_its_special_tokens(bert):
    encoded = bert.tokenizer("Paris is a city.", return_tensors="pt")["input_ids"]
    assert encoded[0, [0, -1]].tolist() == [101, 102]
    assert torch.equal(bert("Paris is a city."), bert(encoded))


def test_robertas_worst_outlier_is_588(roberta, paragraphs):
    assert mf.find_outliers(roberta, paragraphs[:6], candidates=2).dims[0] == 588


@pytest.mark.parametrize(
    ("name", "dims", "rises"), [("bert", [308, 381], [1.56, 0.41, 3.31]), ("roberta", [77, 588], [0.39, 3.29, 5.60])]
)
def test_each_reference_rise_in_loss_lies_in_an_interval_that_excludes_zero(request, paragraphs, name, dims, rises):
    table = mf.outliers.dim_damage(request.getfixturevalue(name), paragraphs[:20], dims, controls=0).table
    for row, rise in zip(table.iloc[1:].itertuples(), rises, strict=True):
        assert 0 < row.damage_low < rise < row.damage_high


def test_berts_outliers_and_pushes_do_far_more_harm_than_random_dimensions(bert, paragraphs):
    found = mf.outliers.dim_damage(bert, paragraphs[:6], [308, 381], controls=3, test_each=False)
    damage = found.draws.groupby("control")["damage"].mean()
    assert 10 * abs(damage["dims"]) < min(damage["push"], damage["real"])
    assert damage["dims"] < damage["push"] < damage["real"]  # The mean of these three pushes, which is no verdict.


def test_berts_correlations(bert, paragraphs, shared):
    counts = mf.read_counts(shared / "data/word_counts/bert-base-uncased_wiki_word_counts.json")
    table = mf.outliers.frequency_correlation(bert, paragraphs[:32], [308, 381], counts, controls=0).table.query(
        "not special_tokens"
    )
    wanted = {
        308: [0.86, 0.80, 0.74, 0.71, 0.68, 0.63, 0.57, 0.52, 0.45, 0.19, -0.02, -0.13, -0.15],
        381: [-0.10, 0.08, 0.15, 0.29, 0.46, 0.50, 0.43, 0.35, 0.29, 0.26, -0.11, -0.09, 0.06],
    }
    for dim, values in wanted.items():
        assert table[table["dim"] == dim]["pearson"].tolist() == pytest.approx(values, abs=0.08)
    received = mf.outliers.attention_correlation(bert, paragraphs[:32], [381], controls=0).by_layer.query(
        "special_tokens"
    )
    assert received["pearson"].tolist() == pytest.approx(
        [0.16, 0.14, 0.17, 0.66, 0.97, 0.92, 0.79, 0.60, 0.46, 0.38, -0.16, -0.14], abs=0.1
    )


def test_robertas_published_counts_cover_the_text(roberta, paragraphs, shared):
    counts = mf.read_counts(shared / "data/word_counts/roberta-base_wiki_word_counts.json")
    assert mf.outliers.frequency_correlation(roberta, paragraphs[:8], [588], counts, controls=0).coverage > 0.98
