import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

import mechfourier as mf
from mechfourier.training.answer_trainer import AnswerCollator, _answer_logits
from mechfourier.training.muon import Muon
from tests import tiny

SHORT = {"steps": 12, "batch_size": 16, "checkpoint_steps": 4, "warmup_steps": 2, "device": "cpu"}


def task():
    return mf.addition(operands=range(12))


@pytest.mark.parametrize("regime", ["lora", "full", "scratch", "frozen-embeddings"])
def test_each_regime_learns_and_loads_with_the_score_that_it_saved(regime, folders, tmp_path):
    rate = {} if regime == "lora" else {"learning_rate": 3e-3}
    run = mf.train(tmp_path, task(), model=folders["gpt2"], regime=regime, prepend_bos=True, **SHORT, **rate)
    model, base = mf.load(tmp_path), tiny.loaded("gpt2")
    score = mf.evaluate(model, task().test)
    assert (score.accuracy, score.loss) == pytest.approx(tuple(run.scores.iloc[1][["accuracy", "loss"]]), abs=1e-3)
    assert run.table["train_loss"].iloc[-1] < run.table["train_loss"].iloc[0]
    assert model.cfg.default_prepend_bos
    assert torch.equal(model.W_E, base.W_E) == (regime in ("lora", "frozen-embeddings"))
    assert torch.allclose(model.W_pos, base.W_pos, atol=0.05) == (regime in ("lora", "full"))
    assert mf.fourier.compare(tmp_path, task().test).scores["model"].tolist() == [f"checkpoint-{n}" for n in (4, 8, 12)]


def test_answers_of_several_tokens_are_learnt_with_their_end(folders, tmp_path):
    problems = mf.Problems([f"Put {n}:" for n in range(30)], [987] * 30)
    run = mf.train(
        tmp_path,
        problems,
        model=folders["llama"],
        regime="full",
        learning_rate=1e-2,
        **SHORT | {"steps": 30, "checkpoint_steps": 30},
    )
    assert run.scores["accuracy"].tolist() == [1, 1]
    assert mf.evaluate(mf.load(tmp_path), problems).predictions == [987] * 30


def test_a_prompt_and_its_answer_are_taught_as_one_text_and_scored_as_evaluate_does(tmp_path, monkeypatch):
    plain, tokenizer = tiny.plain("gpt2", tokenizer=tiny.decoder_tokenizer(numbers=10, spaced=0))
    for part in (plain, tokenizer):
        part.save_pretrained(tmp_path / "model")
    taught, original = [], Trainer.train

    def train(self, **options):
        taught.extend(example for group in self.train_dataset for example in group)
        original(self, **options)

    monkeypatch.setattr(Trainer, "train", train)
    sums = mf.addition(operands=range(8), templates="{a} + {b} =")
    run = mf.train(tmp_path / "run", sums, model=tmp_path / "model", steps=2, group_size=1, batch_size=4)
    for (prompt, answer), (prompt_ids, answer_ids) in zip(sums.train, taught, strict=True):
        assert prompt_ids == tokenizer.encode(prompt)  # The space is the model's to write.
        assert prompt_ids + answer_ids == [*tokenizer.encode(f"{prompt} {answer}"), tokenizer.eos_token_id]
    score = mf.evaluate(mf.load(tmp_path / "run"), sums.test)
    assert tuple(run.scores.iloc[1][["accuracy", "loss"]]) == pytest.approx((score.accuracy, score.loss))


def test_a_killed_run_resumes_to_the_same_weights_and_refuses_other_settings(folders, tmp_path, interrupt):
    options = {"model": folders["gpt2"], **SHORT}
    mf.train(tmp_path / "whole", task(), **options)
    with interrupt(9):
        mf.train(tmp_path / "killed", task(), **options)
    (tmp_path / "killed/checkpoint-8/trainer_state.json").write_text('{"global_st')  # Killed while saving, too.
    with pytest.raises(mf.InputError, match="has not finished"):
        mf.load(tmp_path / "killed")
    with pytest.raises(mf.InputError, match="rank was 16 and is now 4"):
        mf.train(tmp_path / "killed", task(), rank=4, **options)
    with pytest.raises(mf.InputError, match="problems was"):
        mf.train(tmp_path / "killed", mf.addition(operands=range(13)), **options)
    first = (tmp_path / "killed/checkpoint-4/adapter_model.safetensors").stat().st_mtime_ns
    mf.train(tmp_path / "killed", task(), **options)
    assert (tmp_path / "killed/checkpoint-4/adapter_model.safetensors").stat().st_mtime_ns == first
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("whole", "killed")), atol=0, rtol=0
    )


def test_a_folder_of_other_files_is_never_touched(folders, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(mf.InputError, match="not a mechfourier run"):
        mf.train(tmp_path, task(), model=folders["gpt2"], force=True, **SHORT)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stepz": 3}, "not known"),
        ({"steps": 0}, "at least 1"),
        ({"layers": 2}, "sizes a new model"),
        ({"learning_rate": "fast"}, "learning_rate"),
    ],
)
def test_bad_settings_are_explained(settings, message, tmp_path):
    with pytest.raises(mf.InputError, match=message):
        mf.train(tmp_path, **settings)


def test_a_packed_batch_gives_the_logits_of_a_padded_one():
    plain, _ = tiny.pair("gpt2")
    groups = [[([5, 6, 7], [8, 9]), ([5, 6, 9, 9], [8])], [([5, 6], [7, 8, 4])]]
    packed, padded = (AnswerCollator(packs, torch.float32)(groups) for packs in (True, False))
    assert packed["input_ids"].numel() == 6
    torch.testing.assert_close(_answer_logits(plain, packed), _answer_logits(plain, padded), atol=1e-5, rtol=1e-4)


def test_muon_follows_torchs_own():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(48, 4)) for _ in range(2))
    optimizers = Muon([ours], 0.1), torch.optim.Muon([theirs], 0.1, 0, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(48, 4, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()  # Theirs works in bf16.


def prompts_trained_on(task, folders, tmp_path, monkeypatch):
    seen, original = set(), Trainer.train

    def train(self, **options):
        seen.update(
            tiny.decoder_tokenizer().batch_decode([prompt for group in self.train_dataset for prompt, _ in group])
        )
        return original(self, **options)

    monkeypatch.setattr(Trainer, "train", train)
    mf.train(tmp_path, task, model=folders["gpt2"], steps=1, batch_size=4)
    return seen


def test_a_task_is_trained_on_every_phrasing_and_order_of_its_training_pairs(folders, tmp_path, monkeypatch):
    pairs = [re.findall(r"\d+", prompt) for prompt in task().train.prompts]
    expected = {form.format(a=a, b=b) for form in task().templates for pair in pairs for a, b in (pair, pair[::-1])}
    assert prompts_trained_on(task(), folders, tmp_path, monkeypatch) == expected


@pytest.mark.parametrize("change", ["prompts", "answers", "split", "held-out phrasing"])
def test_a_task_with_a_replaced_split_is_trained_on_as_given(change, folders, tmp_path, monkeypatch):
    given = task()
    prompts, answers = given.train.prompts, given.train.answers
    a, b, total = next(
        fact for fact in given.train_facts if given.templates[0].format(a=fact[0], b=fact[1]) not in prompts
    )
    splits = {
        "prompts": {"train": mf.Problems([f"Put {prompt}" for prompt in prompts], answers)},
        "answers": {"train": mf.Problems(prompts, answers[::-1])},
        "split": {"train": mf.addition(operands=range(12), seed=1).train},
        "held-out phrasing": {"test": mf.Problems([given.templates[0].format(a=a, b=b)], [total])},
    }
    changed = replace(given, **splits[change])
    assert prompts_trained_on(changed, folders, tmp_path, monkeypatch) == set(changed.train.prompts)


def test_shuffled_embeddings_move_the_numbers_rows_and_no_others(folders, tmp_path):
    mf.train(tmp_path, task(), model=folders["gpt2"], regime="shuffled-embeddings", steps=2)
    rows, base = (load_file(run / "model.safetensors")["transformer.wte.weight"] for run in (tmp_path, folders["gpt2"]))
    numbers = tiny.decoder_tokenizer().convert_tokens_to_ids([str(n) for n in range(tiny.NUMBERS)])
    moved = (rows != base).any(1).nonzero().flatten().tolist()
    assert set(moved) <= set(numbers)
    assert len(moved) > 0.8 * len(numbers)
    assert sorted(rows.tolist()) == sorted(base.tolist())
