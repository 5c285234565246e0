"""The grokking preset, and the files of models that were built in TransformerLens."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import mechfourier as mf
from mechfourier.cli.main import app
from mechfourier.training import grokking
from mechfourier.training.grokking_model import last_logits
from tests import tiny

SMALL = {"preset": "grokking", "modulus": 7, "width": 16, "neurons": 64, "checkpoint_steps": 20, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grokking")
    return folder, mf.train(folder, steps=40, **SMALL)


def record(folder):
    return json.loads((folder / "mechfourier.json").read_text())


def test_the_saved_model_is_the_one_that_was_trained(run):
    folder, result = run
    model, tokens = mf.load(folder), torch.tensor([[a, b, 7] for a in range(7) for b in range(7)])
    expected = last_logits(load_file(folder / "model.safetensors"), tokens)
    torch.testing.assert_close(model(tokens)[:, -1], expected, atol=1e-4, rtol=0)
    for column in ("step", "train_loss", "test_loss", "train_accuracy", "test_accuracy"):
        assert result.table[column].tolist() == pytest.approx(
            [row[column] for row in record(folder)["curve"]], abs=1e-4
        )
    assert result.table["train_accuracy"].iloc[-1] == 1 and 0 < result.first_fit["step"] < 40
    assert result.grokked is False and "has not grokked" in result.summary()
    assert len(mf.training.learning_curves(folder).figure().data[0].y) == 3


def test_a_run_goes_on_exactly_from_its_last_whole_checkpoint(run, tmp_path):
    mf.train(tmp_path, steps=30, **SMALL)
    damaged = tmp_path / "checkpoint-30/optimizer.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-9])
    kept = (tmp_path / "checkpoint-20/model.safetensors").stat().st_mtime_ns
    with pytest.warns(mf.MechFourierWarning, match="checkpoint-30 is damaged"):
        mf.train(tmp_path, steps=40, **SMALL)
    assert (tmp_path / "checkpoint-20/model.safetensors").stat().st_mtime_ns == kept
    assert (tmp_path / "model.safetensors").read_bytes() == (run[0] / "model.safetensors").read_bytes()
    assert record(tmp_path) == record(run[0])
    with pytest.raises(mf.InputError, match="seed was 0 and is now 1"):
        mf.train(tmp_path, steps=40, seed=1, **SMALL)
    with pytest.raises(mf.InputError, match="already at step 40"):
        mf.train(tmp_path, steps=20, **SMALL)


def test_it_stops_once_the_test_accuracy_has_held():
    training = grokking._Training(mf.training.Grokking(modulus=7, width=8, hold_steps=200), torch.device("cpu"))
    stops = []
    for step, accuracy in zip(range(0, 700, 100), [0, 1, 1, 0.99, 1, 1, 1], strict=True):
        training.step = step
        training.curve.append({"step": step, "test_accuracy": accuracy})
        stops.append(training.is_finished())
    assert stops == [False] * 6 + [True]


def test_the_modular_command_measures_a_run_and_follows_its_strongest_frequency(run, tmp_path):
    command = ["modular", str(run[0]), "--only", "neurons", "--json", "--out", str(tmp_path)]
    results = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)["results"]
    measured = {row["measure"]: row["value"] for row in results["modular"]["table"]}
    assert measured["excluded_loss"] == pytest.approx(run[1].table["excluded_loss"].iloc[-1])
    assert f"frequency {run[1].key_frequencies[0]} adds" in results["neurons"]["summary"]


def test_the_command_trains_and_starts_over(run, tmp_path):
    shutil.copytree(run[0], tmp_path, dirs_exist_ok=True)
    command = (
        f"train --preset grokking --task subtraction-mod-5 --steps 1 --set width=8 --json --force --out {tmp_path}"
    )
    done = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert len(json.loads(done.stdout)["results"]["training"]["table"]) == 2
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-0", "checkpoint-1"]
    assert mf.load_result(tmp_path / "results/training.safetensors").provenance["operation"] == "subtraction"


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("addition", {}, "addition-mod-113"),
        (None, {"train_share": 1.0}, "some to test on"),
        (None, {"rank": 4}, "setting='rank' is not known"),
        (None, {"checkpoint_steps": 1}, "1,000 checkpoints"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, task, settings, message):
    with pytest.raises(mf.InputError, match=message):
        mf.train(tmp_path / "run", task, preset="grokking", **settings)
    assert not (tmp_path / "run").exists()


def test_a_users_own_state_dicts_open_beside_their_settings(tmp_path):
    settings = {"n_layers": 2, "d_model": 32, "d_head": 8, "d_mlp": 48, "n_ctx": 3, "d_vocab": 12, "d_vocab_out": 11}
    settings |= {"act_fn": "relu", "normalization_type": "LN"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    models = {tmp_path / f"epoch_{epoch}.pt": tiny.toy(epoch, normalization_type="LN") for epoch in (5, 70)}
    for path, model in models.items():
        torch.save(model.state_dict(), path)
    tokens = torch.tensor([[3, 9, 11]])
    assert mf.load(path, device="cpu")(tokens).equal(model(tokens))
    assert mf.load(path, dtype="float64", device="cpu")(tokens).dtype == torch.float64
    assert mf.fourier.modular_progress(list(models), 11).table["step"].tolist() == [5, 70]
    with pytest.raises(mf.InputError, match="has no model"):
        mf.load(tmp_path)
    for change, message in (
        ({"d_mlp": 40}, "do not fit"),
        ({"n_layers": 3}, "do not fit"),
        ({"rotary_dim": 4}, "sets"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(settings | change))
        with pytest.raises(mf.InputError, match=message):
            mf.load(path)
