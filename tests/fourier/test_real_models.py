import numpy as np
import pandas as pd
import pytest

import mechfourier as mf
from mechfourier.models.hub import BUNDLED
from tests import tiny

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def reference(shared):
    folder = shared / "models/gpt2-addition-reference"
    return (
        mf.load("openai-community/gpt2", adapter=folder, device="cpu"),
        mf.read_problems(folder / "problems.csv"),
        folder,
    )


@pytest.mark.parametrize("convention", ["exact", "paper"])
def test_the_lens_and_the_ablation_match_an_independent_computation(reference, convention):
    model, problems, folder = reference
    wanted = pd.read_csv(folder / "lens.csv").query("convention == @convention")
    both = wanted.merge(
        mf.fourier_lens(model, problems, convention=convention).table, on=["site", "layer", "component"]
    )
    assert len(both) == len(wanted) > 0
    for _, rows in both.groupby(["site", "layer"]):
        assert np.linalg.norm(rows["magnitude_x"] - rows["magnitude_y"]) < 0.002 * np.linalg.norm(rows["magnitude_x"])
    wanted = pd.read_csv(folder / "ablation.csv").query("convention == @convention")
    table = mf.ablate(model, problems, convention=convention, controls=0).table
    assert table[["removed", "sites"]].to_numpy().tolist() == wanted[["removed", "site"]].to_numpy().tolist()
    assert table["accuracy"].tolist() == pytest.approx(wanted["accuracy"].tolist(), abs=2 / 256)
    assert table["loss"].tolist() == pytest.approx(wanted["loss"].tolist(), rel=0.01, abs=0.001)
    assert table["rank"].tolist() == [0, 98, 98, 98, 421, 421, 421]


def test_the_bundled_model_adds(adder):
    score, saved = mf.evaluate(adder, mf.addition().test[::8]), mf.training.learning_curves("gpt2-addition").scores
    assert score.accuracy == saved.set_index("split").loc["test", "accuracy"] == 1
    assert score.loss < 0.002
    assert sum(path.stat().st_size for path in BUNDLED["gpt2-addition"].iterdir()) < 6e6


@pytest.mark.both_versions
def test_the_bundled_model_has_the_papers_peaks_and_a_filter_clears_them(adder):
    problems = mf.addition().test[:24]
    lens = mf.fourier_lens(adder, problems)
    assert {2, 2.5, 5} <= set(lens.peaks()["period"])
    assert lens.peaks()["layer"].min() >= 7  # The earlier residuals hold a large wave that is the same for all.
    with mf.patched(adder, mf.low_pass(sites="mlp")):
        share = mf.fourier_lens(adder, problems).table["magnitude"] / lens.table["magnitude"]
    assert share[lens.table.eval("site == 'mlp' and period <= 10.4")].max() < 1e-4


def test_removing_component_5_from_the_bundled_model_leaks_a_quarter_only_as_a_plain_projection(adder):
    assert mf.remove_periods(components=5, hold=[]).leakage(adder) == pytest.approx(0.27, abs=0.01)
    assert mf.remove_periods(components=5).leakage(adder) < 0.01


@pytest.fixture(scope="module")
def gpt2():
    return mf.load("openai-community/gpt2", prepend_bos=True, device="cpu")


@pytest.mark.both_versions
def test_a_model_that_the_user_loaded_and_folded_reads_the_same(gpt2):
    import transformer_lens

    if tiny.ON_VERSION_3:
        theirs = transformer_lens.HookedTransformer.from_pretrained("gpt2", device="cpu")
    else:
        theirs = transformer_lens.TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
        theirs.enable_compatibility_mode(disable_warnings=True)
    problems, results = mf.addition().test[:8], []
    for model in (theirs, gpt2):
        with mf.patched(model, mf.high_pass(sites="attn")):
            results.append(mf.fourier_lens(model, problems).table["magnitude"].to_numpy())
    assert np.linalg.norm(results[0] - results[1]) < 1e-3 * np.linalg.norm(results[1])


def test_plain_gpt2_is_told_that_it_cannot_add_and_still_shown(gpt2):
    with pytest.warns(mf.MechFourierWarning, match=r"cannot do this task: its accuracy is \d"):
        lens = mf.fourier_lens(gpt2, mf.addition().few_shot(4).test[:12])
    assert len(lens.figure().data) == 6


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("openai-community/gpt2", (521, False, False)),
        ("EleutherAI/pythia-160m", (558, True, False)),
        ("HuggingFaceTB/SmolLM2-135M", (10, False, True)),
    ],
)
def test_real_tokenizers(name, facts):
    audit = mf.fourier.audit_tokenizer(name, up_to=10)
    assert (audit.single_tokens, audit.leading_space, audit.by_digit, audit.prepends_bos) == (*facts, False)
