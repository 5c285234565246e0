import json

import pytest
import torch
from safetensors.torch import load_file
from sklearn.decomposition import PCA
from typer.testing import CliRunner

import mechfourier as mf
from mechfourier.cli.main import app
from tests import tiny
from tests.training.test_resuming import assert_same_run, stopped_copy

PRESETS = ["narrow-scratch", "narrow-frozen-embeddings", "narrow-shuffled-embeddings"]
TASK = mf.addition(operands=range(20))
BRIEF = {"width": 16, "steps": 8, "warmup_steps": 2, "checkpoint_steps": 4, "batch_size": 32}


@pytest.fixture(scope="module")
def runs(folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("narrow")
    for preset in PRESETS:
        mf.train(root / preset, TASK, preset=preset, model=folders["gpt2"], **BRIEF)
    return root


def embeddings(folder):
    return load_file(folder / "model.safetensors")["transformer.wte.weight"]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_narrow_adder_reads_three_tokens_and_loads_with_its_score(preset, runs):
    model = mf.load(runs / preset)
    assert TASK.test.encode(model).tokens.shape == (len(TASK.test), 3)
    phrasings = mf.Problems(["What is the sum of 7 and 12? Answer:", "7+12="], [19, 19])
    assert phrasings.encode(model).tokens.tolist() == [[7, 12, tiny.NUMBERS]] * 2
    assert not embeddings(runs / preset)[tiny.NUMBERS :].any()
    saved, score = mf.training.learning_curves(runs / preset).scores.iloc[1], mf.evaluate(model, TASK.test)
    assert (score.accuracy, score.loss) == pytest.approx((saved["accuracy"], saved["loss"]), abs=1e-4)
    assert mf.fourier_lens(model, TASK.test).table["period"].max() == 40


def test_frozen_rows_are_the_principal_components_and_the_control_only_shuffles_them(runs):
    frozen, shuffled = (embeddings(runs / preset)[: tiny.NUMBERS] for preset in PRESETS[1:])
    plain, tokenizer = tiny.plain("gpt2")
    source = plain.transformer.wte.weight[tokenizer.convert_tokens_to_ids([str(n) for n in range(tiny.NUMBERS)])]
    components = torch.from_numpy(PCA(16).fit_transform(source.detach().double().numpy())).float()
    components *= 0.1 / components.std()
    torch.testing.assert_close(frozen @ frozen.T, components @ components.T)  # A rotation keeps inner products.
    assert sorted(shuffled.tolist()) == sorted(frozen.tolist())
    assert (shuffled != frozen).any(1).float().mean() > 0.8
    learnt = [embeddings(runs / "narrow-scratch" / f"checkpoint-{step}") for step in (4, 8)]
    assert (learnt[0] != learnt[1]).any(1)[: tiny.NUMBERS].all()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_narrow_adder_resumes_exactly(preset, runs, folders, tmp_path):
    mf.train(stopped_copy(runs / preset, tmp_path, 4), TASK, preset=preset, model=folders["gpt2"], **BRIEF)
    assert_same_run(runs / preset, tmp_path)


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        (mf.addition(operands=range(30)), {}, "only the numbers 0 to 40"),
        (mf.Problems([f"-{n} + 20 =" for n in range(1, 20)], range(19, 0, -1)), {}, "only the numbers 0 to 40"),
        (TASK, {"width": 48}, "principal components"),
        (TASK, {"width": 18}, "multiple of 4"),
    ],
)
def test_what_a_narrow_adder_cannot_hold_is_refused(task, changes, message, folders, tmp_path):
    with pytest.raises(mf.InputError, match=message):
        mf.train(tmp_path, task, preset=PRESETS[1], model=folders["gpt2"], **BRIEF | changes)
    assert not any(tmp_path.iterdir())


def test_one_command_compares_presets_over_seeds(folders, tmp_path):
    command = f"train --preset {','.join(PRESETS[:2])} --seeds 2 --seed 3 --max-operand 19 --steps 2 --set width=16"
    outcome = CliRunner().invoke(app, [*command.split(), "--model", str(folders["gpt2"]), "--out", str(tmp_path)])
    assert outcome.exit_code == 0, outcome.exception
    curves = mf.load_result(tmp_path / "results/training.safetensors")
    seeds = {run: settings["seed"] for run, settings in curves.provenance["settings"].items()}
    assert seeds == {f"{preset}-seed-{seed}": seed for preset in PRESETS[:2] for seed in (3, 4)}
    assert [trace.name for trace in curves.figure().data if trace.showlegend] == PRESETS[:2]
    compared = json.loads((tmp_path / "results/summary.json").read_text())["results"]["comparison"]["table"]
    assert [row["model"] for row in compared] == PRESETS[:2]
