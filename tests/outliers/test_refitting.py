"""The refit of a temperature and a frequency bias, on a planted frequency direction and on a null."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import mechfourier as mf
from tests import tiny

DIM = 17


@pytest.fixture(scope="module")
def planted():
    """Texts of words drawn by Zipf's law, and a GPT-2 whose one constant dimension adds their log frequency."""
    plain, tokenizer = tiny.plain("gpt2", tie_word_embeddings=False)
    words = [token for token in tokenizer.get_vocab() if token.startswith(" ") and token[1:].isalpha()]
    words, generator = sorted(words)[:200], torch.Generator().manual_seed(0)
    ids, counts = torch.tensor(tokenizer.convert_tokens_to_ids(words)), (1e6 / torch.arange(1, 201) ** 1.2).round()
    with torch.no_grad():
        for name, weight in plain.named_parameters():
            if ".ln_" in name:
                weight[DIM] = name.endswith("ln_f.bias")
        plain.lm_head.weight *= 0.5
        plain.lm_head.weight[:, DIM] = 0
        plain.lm_head.weight[ids, DIM] = counts.log1p()
    drawn = counts.multinomial(24 * 40, replacement=True, generator=generator).view(24, 40)
    texts = ["".join(words[word] for word in row) for row in drawn]
    return plain, mf.load(plain, tokenizer=tokenizer), texts, dict(zip(words, counts.int().tolist(), strict=True))


def test_a_planted_frequency_direction_is_undone_and_the_fit_is_that_of_plain_torch(planted):
    plain, model, texts, counts = planted
    found = mf.outliers.prediction_frequency(model, texts, DIM, mf.data.Counts(counts), controls=0)
    intact, removed = found.refit.itertuples()
    assert removed.undone_low < 1.01
    assert 0.99 < removed.undone_high < 1.1
    assert removed.frequency_bias == pytest.approx(1, abs=0.1)
    assert intact.gain < 0.1 * removed.gain
    assert "undo is 100%" in found.summary()

    log_counts = mf.data.Counts(counts).by_id(model.tokenizer).float().log1p()

    def loss(study, scale, bias):
        tokens = torch.tensor(study.token_ids)
        logits = (plain(tokens).logits.detach() - log_counts)[:, :-1]
        return cross_entropy((scale * logits + bias * log_counts).mT, tokens[:, 1:])

    (fitting, testing), both = mf.Study(model, texts).split(), torch.tensor([1.0, 0.0], requires_grad=True)
    optimiser = torch.optim.LBFGS([both], line_search_fn="strong_wolfe")

    def step():
        optimiser.zero_grad()
        (value := loss(fitting, *both)).backward()
        return value

    optimiser.step(step)
    assert removed.gain == pytest.approx((loss(testing, 1, 0) - loss(testing, *both)).item(), abs=5e-3)


def test_counts_that_the_direction_does_not_follow_undo_nothing(planted):
    _, model, texts, true = planted
    vocabulary = sorted(model.tokenizer.get_vocab())
    excess = torch.tensor([true.get(token, 0) for token in vocabulary]) / sum(true.values()) - 1 / len(vocabulary)
    logs = 4 * torch.rand(len(vocabulary), generator=torch.Generator().manual_seed(1))
    logs -= excess * (excess @ logs) / (excess @ excess)  # So few words are common that chance alone would favour them.
    counts = mf.data.Counts(dict(zip(vocabulary, (8 + logs).exp().int().tolist(), strict=True)))
    removed = mf.outliers.prediction_frequency(model, texts, DIM, counts, controls=0).refit.iloc[1]
    assert removed["damage"] > 2
    assert -0.03 < removed["undone_low"] < removed["undone_high"] < 0.03


def test_no_share_is_given_of_a_damage_that_is_not_there_nor_from_one_example(planted):
    _, model, texts, counts = planted
    tokenizer, silent = model.tokenizer, tiny.plain("gpt2", tie_word_embeddings=False)[0]
    for name, weight in silent.named_parameters():
        if ".ln_" in name:
            weight.data[DIM] = 0
    found = mf.outliers.prediction_frequency(
        mf.load(silent, tokenizer=tokenizer), texts[:6], DIM, mf.data.Counts(counts), controls=0
    )
    assert found.refit["undone"].isna().all()
    assert "undo" not in found.summary()
    alone = mf.outliers.prediction_frequency(model, ["".join(texts[:3])], DIM, mf.data.Counts(counts), controls=0)
    assert alone.refit.empty
    assert any("only one example" in note for note in alone.notes)
