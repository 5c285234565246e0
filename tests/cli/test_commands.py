import io
import json
import os
import subprocess
import sys

import pandas as pd
import pytest

import mechfourier as mf
from mechfourier.cli.main import main
from tests import tiny
from tests.outliers.test_quantization_damage import written_by


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with two tiny models, and returns its exit code and what it printed."""
    for family in ("gpt2", "bert"):
        for part in tiny.plain(family):
            part.save_pretrained(tmp_path / f"tiny-{family}")
    (tmp_path / "texts.txt").write_text("\n".join(tiny.texts() * 8))
    monkeypatch.chdir(tmp_path)

    def call(line):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mechfourier", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call


def test_fourier_prints_and_writes_what_python_computes(run, tmp_path):
    code, out, _ = run("fourier tiny-gpt2 --max-operand 19 --limit 12 --only lens,ablation --out result --json")
    problems = mf.addition(operands=range(20)).test[:12]
    assert code == 0
    assert json.loads(out)["results"]["ablation"]["table"][0]["loss"] == pytest.approx(
        mf.evaluate(tiny.loaded("gpt2"), problems).loss
    )
    wanted = mf.fourier_lens(tiny.loaded("gpt2"), problems).table["magnitude"]
    assert mf.load_result("result/lens.safetensors").table["magnitude"].to_numpy() == pytest.approx(
        wanted.to_numpy(), rel=1e-4
    )
    assert run("report result/lens.safetensors --out page.html")[0] == 0
    assert "Fourier lens" in (tmp_path / "page.html").read_text()


def test_an_earlier_run_is_replaced_only_by_force_and_other_files_never(run, tmp_path):
    (tmp_path / "mine.csv").write_text("prompt,answer\nAdd:,3\n")
    line = "fourier tiny-gpt2 --problems mine.csv --out result"
    code, out, _ = run(f"{line} --only score,lens")
    assert (code, "cannot do this task" in out) == (0, True)
    (tmp_path / "result/notes.csv").write_text("mine")
    assert run(f"{line} --only score")[::2] == (
        2,
        "Error: result already exists. Choose another path, or replace it with --force (force=True).\n",
    )
    assert run(f"{line} --only score --force")[0] == 0
    assert sorted(path.stem for path in (tmp_path / "result").iterdir()) == [
        "notes",
        "report",
        "score",
        "score",
        "summary",
    ]


def test_outliers_says_none_and_why_it_stops_there(run, tmp_path):
    code, out, _ = run("outliers tiny-bert --data texts.txt --sample 8")
    assert (code, "No outlier" in out, "Not run, damage" in out) == (0, True, True)
    assert "\nVerdict\nNothing that was found on this data calls for special care." in out
    assert next(iter(json.loads((tmp_path / "out/outliers/summary.json").read_text())["results"])) == "verdict"
    assert "none is above 100" in run("outliers tiny-bert --only massive")[1]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["outliers", "outliers-2"]


def test_outliers_ends_with_the_command_that_makes_its_recipe_unless_it_gives_no_advice(run, tmp_path):
    plain, tokenizer = tiny.plain("llama", tie_word_embeddings=False)
    (tmp_path / "own.txt").write_text("\n".join(written_by(plain, tokenizer, 16)))
    for part in (plain, tokenizer):
        part.save_pretrained(tmp_path / "llama")
    line = "outliers llama --only quantization --format Q4_0,Q8_0 --mean-bits"
    code, out, _ = run(f"{line} 7 --data own.txt --out result")
    assert (code, out.splitlines()[-1]) == (0, mf.load_result("result/quantization.safetensors").export("llama.cpp"))
    assert "llama-quantize" not in run(f"{line} 4.5 --data texts.txt --sample 2")[1]
    assert "too few" in run("outliers llama --mean-bits 4")[2]


def test_outliers_reads_its_files_in_the_encoding_given(run, tmp_path):
    tables = []
    for encoding in ("utf-8", "cp037"):
        (tmp_path / "own.txt").write_text("\n".join(tiny.texts(4)), encoding=encoding)
        (tmp_path / "own.csv").write_text("token,count\nthe,500\n", encoding=encoding)
        files = f"--data own.txt --corpus own.txt --counts own.csv --encoding {encoding}"
        code, out, _ = run(f"outliers tiny-bert {files} --dims 3 --only frequency --json")
        assert code == 0
        tables.append(json.loads(out)["results"]["frequency"]["table"])
    assert tables[0] == tables[1]


def test_the_training_commands(run, tmp_path):
    (tmp_path / "task").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"task/{split}.csv").write_text("text,label\n" + "bread,a\nglacier,b\n" * 4)
    lines = [
        "train --model tiny-gpt2 --task addition-mod-7 --steps 2 --set batch_size=8 --out lora",
        "finetune tiny-bert --data task --dims 3,9 --seeds 1 --tune epochs=1 --out tuned",
        "emergence tiny-bert ./tiny-bert --texts texts.txt --sample 8 --dims 3 --out series",
    ]
    for line in lines:
        code, out, _ = run(f"{line} --json")
        assert code == 0
        assert all(result["table"] for result in json.loads(out)["results"].values())
    assert mf.load("lora").cfg.n_layers == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fourier tiny-gpt2 --problems missing.csv", "no file or folder"),
        ("fourier tiny-gpt2 --task division", "not known"),
        ("fourier tiny-gpt2 --only lenz", "'lens'"),
        ("fourier .", "holds no model"),
        ("outliers tiny-bert --data texts.txt --dims 99", "run from 0 to 63"),
        ("outliers tiny-bert --dims a", "whole numbers"),
        ("outliers tiny-bert --out texts.txt --force", "Cannot write"),
        ("train --out x --set rank", "name=value"),
        ("train --out x --model absent/ --steps 5 --set steps=9", "given twice"),
        ("finetune tiny-bert --out x --task WNLI", "not known"),
        ("pretrain texts.txt --out x --tune epochs=1", "needs --task or --data"),
        ("train --out x --task addition --set task=subtraction", "overruled"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(run, line, message):
    code, out, error = run(line)
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert message in error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fourier . --only lenz", "'lens'"),
        ("fourier . --only ,", "empty"),
        ("fourier . --convention papper", "'paper'"),
        ("fourier . --convention paper --only steering", "no effect"),
        ("fourier . --template {a}+{b}= --only probes", "--template would have no effect"),
        ("fourier . --shots 4 --only embeddings", "--shots would have no effect"),
        ("fourier . --problems one.csv --shots 1", "use up"),
        ("outliers . --data texts.txt --only damag", "'damage'"),
        ("outliers . --data missing.txt", "no file or folder"),
        ("outliers . --data texts.txt --corpus missing.txt", "no file or folder"),
        ("outliers . --data texts.txt --dims ,", "whole numbers"),
        ("outliers . --format Q4_K", "Choose from"),
        ("outliers . --mean-bits 5 --budget 0.1", "not both"),
        ("outliers . --format int8 --only massive", "would have no effect"),
        ("outliers . --encoding cp1251", "none is given"),
        ("outliers . --out folder.html --force", "Cannot write"),
    ],
)
def test_an_option_that_is_wrong_or_would_be_ignored_is_refused_before_the_model_loads(run, tmp_path, line, message):
    (tmp_path / "one.csv").write_text("prompt,answer\nAdd:,3\n")
    (tmp_path / "folder.html").mkdir()
    code, _, error = run(line)  # Loading would fail with another message, since "." holds no model.
    assert code == 2
    assert message in error


def test_output_survives_windows_1252(run, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        assert run("outliers tiny-bert --only weights")[0] == 0
    assert rb"beyond 3\u03c3" in output.buffer.getvalue()


@pytest.mark.parametrize("width", [50, 80, 200])
def test_tables_fit_the_terminal_and_json_keeps_every_digit(run, monkeypatch, width):
    row = {"condition": "[bold]cut", "accuracy": 0.003906, "accuracy_low": 0.001, "accuracy_high": 0.02}
    row |= {"p_value": 9.445e-15} | {f"measure_{n}": 1000.25 + n for n in range(12)}
    mf.Result(table=pd.DataFrame([row]), provenance={"loss": float("nan")}).save("wide")
    monkeypatch.setenv("COLUMNS", str(width))
    out = run("report wide")[1]
    assert max(map(len, out.splitlines())) <= width
    for text in (
        "[bold]cut",
        "0.4% (0.1% to 2.0%)",
        "<0.001",
        "accuracy: The share",
        *(f"1,0{n:02}" for n in range(12)),
    ):
        assert text in out
    (saved,) = json.loads(run("report wide --json")[1])["results"].values()
    assert (saved["table"], saved["provenance"]) == ([row], {"loss": None})


def test_importing_and_help_need_no_torch():
    script = (
        "import sys, mechfourier.cli.main as m; m.app(['--help'], standalone_mode=False); print('torch' in sys.modules)"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "demo" in out
    assert out.endswith("False\n")


@pytest.mark.slow
def test_a_missing_model_without_a_network_is_one_line(tmp_path):
    offline = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "mechfourier", "fourier", "gpt2-addition"]
    done = subprocess.run(command, capture_output=True, text=True, env=offline, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot be reached" in done.stderr


def test_help_lists_what_only_takes(run):
    from mechfourier.suites import fourier, outliers

    for command, suite in {"fourier": fourier, "modular": fourier, "outliers": outliers}.items():
        assert f"commas: {', '.join(suite.ANALYSES)}." in " ".join(run(f"{command} --help")[1].split())


@pytest.mark.parametrize("command", ["fourier model", "outliers model", "experiment few-shot"])
def test_a_device_map_reaches_the_loader(run, monkeypatch, command):
    def load(*_, device_map, **__):
        raise mf.InputError(repr(device_map))

    monkeypatch.setattr(mf, "load", load)
    assert run(f"{command} --device-map auto")[2] == "Error: 'auto'\n"
    assert run(f'{command} --device-map {{"":"cpu"}}')[2] == "Error: {'': 'cpu'}\n"
    assert "not both" in run(f"{command} --device-map auto --device cpu")[2]


def test_a_readers_warning_is_not_silenced_as_the_results_notes_are(run, tmp_path):
    (tmp_path / "mine.csv").write_text("prompt,answer\nAdd the café's bill:,3\n", encoding="cp1252")
    with pytest.warns(mf.MechFourierWarning) as caught:
        assert "cannot do this task" in run("fourier tiny-gpt2 --problems mine.csv --only lens")[1]
    told = " ".join(str(warning.message) for warning in caught)
    assert ("is not Unicode" in told, "cannot do this task" in told) == (True, False)
