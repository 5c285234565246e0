"""Whatever PEFT trained, the loaded model computes what the PEFT model does."""

import copy
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import mechfourier as mf
from mechfourier.core.installed import installed
from mechfourier.models.hub import BUNDLED
from tests import tiny

TOKENS = torch.arange(7, 19).reshape(2, 6)


def saved_base(folder, family="gpt2", head=None, **changes):
    plain, tokenizer = tiny.plain(family, head, **changes)
    plain.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def opened(folder, head="ForCausalLM", **options):
    return getattr(transformers, "AutoModel" + head).from_pretrained(folder, **options)


def trained(model, config):
    """The model with an adapter, every trainable weight of which has moved."""
    tuned, generator = get_peft_model(model, config), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return tuned.eval()


def assert_gives(model, wanted, input=TOKENS):
    torch.testing.assert_close(model(input), wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["wte"]),
        LoraConfig(target_modules=["lm_head"]),
        LoraConfig(target_modules=["wte", "lm_head", "c_fc"]),
        LoraConfig(target_modules=["wte"], ensure_weight_tying=True),
        LoraConfig(target_modules=["c_attn"], bias="all"),
        LoraConfig(target_modules=["c_attn"], use_dora=True, modules_to_save=["wte"]),
        LoraConfig(target_modules=["c_attn"], trainable_token_indices=[8, 15]),
        pytest.param(
            LoraConfig(target_modules=["c_fc"], init_lora_weights="olora"),
            marks=pytest.mark.skipif(installed("peft") < (0, 20), reason="PEFT 0.19 cannot run OLoRA on GPT-2"),
        ),
        peft.IA3Config(),
        peft.LNTuningConfig(target_modules=["ln_1"]),
    ],
    ids=["wte", "lm_head", "both ends", "kept tied", "biases", "dora", "tokens", "olora", "ia3", "norms"],
)
def test_an_adapter_computes_the_same_by_every_route_and_spares_the_given_models(config, tmp_path):
    folder = saved_base(tmp_path / "base")
    base, tuned = opened(folder), trained(opened(folder), config)
    tuned.save_pretrained(tmp_path / "lora")
    wanted, before = tuned(TOKENS).logits, copy.deepcopy([base.state_dict(), tuned.state_dict()])
    assert not torch.allclose(wanted, base(TOKENS).logits, atol=0.01)
    for model in (mf.load(tuned), mf.load(tmp_path / "lora"), mf.load(base, adapter=tmp_path / "lora")):
        assert_gives(model, wanted)
        assert type(model) is type(tiny.loaded("gpt2"))
    torch.testing.assert_close([base.state_dict(), tuned.state_dict()], before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "head", "task", "labels"),
    [
        ("gpt2", "ForSequenceClassification", "SEQ_CLS", 3),
        ("roberta", "ForSequenceClassification", "SEQ_CLS", 1),
        ("distilbert", "ForSequenceClassification", "SEQ_CLS", 2),
        ("bert", "ForTokenClassification", "TOKEN_CLS", 5),
    ],
)
def test_an_adapter_brings_its_task_head(family, head, task, labels, tmp_path):
    folder = saved_base(tmp_path / "base", family)
    targets = ["q_lin"] if family == "distilbert" else None
    tuned = trained(opened(folder, head, num_labels=labels), LoraConfig(task_type=task, target_modules=targets))
    tuned.save_pretrained(tmp_path / "lora")
    base = opened(folder, "ForCausalLM" if family == "gpt2" else "ForMaskedLM")
    for model in (mf.load(tuned), mf.load(tmp_path / "lora"), mf.load(base, adapter=tmp_path / "lora")):
        assert_gives(model, tuned(TOKENS[:1]).logits, TOKENS[:1])


def test_an_image_adapter_brings_its_own_number_of_classes(tmp_path):
    plain, processor = tiny.vit(num_labels=7)
    plain.save_pretrained(tmp_path / "base")
    processor.save_pretrained(tmp_path / "base")
    fresh = opened(str(tmp_path / "base"), "ForImageClassification", num_labels=3, ignore_mismatched_sizes=True)
    tuned = trained(fresh, LoraConfig(target_modules=["q_proj"], modules_to_save=["classifier"]))
    tuned.save_pretrained(tmp_path / "lora")
    pixels = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    assert_gives(mf.load(tmp_path / "lora"), tuned(pixels).logits, pixels)


def test_an_audio_adapter_is_merged(tmp_path):
    plain, processor = tiny.wav2vec2(tmp_path)
    tuned = trained(copy.deepcopy(plain), LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"]))
    tuned.save_pretrained(tmp_path / "lora")
    sound = torch.randn(1, 3000, generator=torch.Generator().manual_seed(0))
    for model in (mf.load(tuned, tokenizer=processor), mf.load(plain, tokenizer=processor, adapter=tmp_path / "lora")):
        assert_gives(model, tuned(sound).logits, sound)


def test_a_head_that_reads_a_weight_which_nobody_saved_is_refused(tmp_path):
    fresh = opened(saved_base(tmp_path / "base", "bert"), "ForSequenceClassification")
    trained(fresh, LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path / "lora")
    with pytest.raises(mf.InputError, match=r"pooler.*left random"):
        mf.load(tmp_path / "lora")


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {}), ("gpt2", {"trainable_token_indices": [8]}), ("llama", {"modules_to_save": ["embed_tokens"]})],
)
def test_an_adapter_brings_its_added_tokens(family, options, tmp_path):
    folder = saved_base(tmp_path / "base", family)
    base, tokenizer = opened(folder), transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<mine>"])
    base.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)
    tuned = trained(base, LoraConfig(task_type="CAUSAL_LM", **options))
    tuned.save_pretrained(tmp_path / "lora")
    tokenizer.save_pretrained(tmp_path / "lora")
    wanted = tuned(torch.tensor([tokenizer.encode("1<mine>2")])).logits
    assert wanted.shape[1] == 3
    for model in (mf.load(tmp_path / "lora"), mf.load(opened(folder), adapter=tmp_path / "lora")):
        assert_gives(model, wanted, "1<mine>2")


def test_an_adapter_of_the_bare_model_acts_under_the_head_and_the_reverse(tmp_path):
    folder = saved_base(tmp_path / "base")
    whole = opened(folder)
    whole.transformer = trained(whole.transformer, LoraConfig(task_type="FEATURE_EXTRACTION"))
    whole.transformer.save_pretrained(tmp_path / "bare")
    for model in (mf.load(whole), mf.load(tmp_path / "bare"), mf.load(opened(folder), adapter=tmp_path / "bare")):
        assert_gives(model, whole(TOKENS).logits)
    bare = mf.load(opened(folder, ""), adapter=tmp_path / "bare")
    assert_gives(bare, whole.transformer(TOKENS).last_hidden_state)

    tuned = trained(opened(folder), LoraConfig(task_type="CAUSAL_LM"))
    tuned.save_pretrained(tmp_path / "whole")
    assert_gives(mf.load(opened(folder, ""), adapter=tmp_path / "whole"), tuned(TOKENS).logits)


def test_an_adapter_of_a_bare_encoder_needs_no_pooler_under_another_head(tmp_path):
    folder = saved_base(tmp_path / "base", "bert")
    tuned = trained(opened(folder, ""), LoraConfig(target_modules=["dense"]))
    tuned.save_pretrained(tmp_path / "lora")
    assert_gives(mf.load(tmp_path / "lora"), opened(folder, "ForMaskedLM").cls(tuned(TOKENS).last_hidden_state))


def test_only_the_active_adapter_is_merged_however_it_was_added(tmp_path):
    folder = saved_base(tmp_path / "base")
    untouched, model = opened(folder)(TOKENS).logits, opened(folder)
    for name in ("first", "second"):
        model.add_adapter(LoraConfig(init_lora_weights=False, modules_to_save=["ln_f"]), name)
    model.set_adapter("first")
    assert_gives(mf.load(model), model(TOKENS).logits)
    model.disable_adapters()
    assert_gives(mf.load(model), untouched)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into an offline cache of the hub, under a name and a revision."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def put(folder, name, revision):
        repository, commit = tmp_path / "cache" / f"models--{name.replace('/', '--')}", revision.encode().hex()
        shutil.copytree(folder, repository / "snapshots" / commit.ljust(40, "0"))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit.ljust(40, "0"))

    return put


def test_an_adapter_on_the_hub_goes_on_the_revision_that_it_was_trained_on(tmp_path, publish):
    publish(saved_base(tmp_path / "late", seed=1), "lab/base", "main")
    publish(saved_base(tmp_path / "early", seed=2), "lab/base", "step1")
    wanted = {}
    for revision, rank in (("main", 2), ("draft", 3)):
        tuned = trained(opened("lab/base", revision="step1"), LoraConfig(r=rank, revision="step1"))
        tuned.save_pretrained(tmp_path / revision, save_embedding_layers=False)
        publish(tmp_path / revision, "lab/lora", revision)
        wanted[revision] = tuned(TOKENS).logits
    for model in (mf.load(tmp_path / "main"), mf.load("lab/lora"), mf.load("lab/base", adapter="lab/lora")):
        assert_gives(model, wanted["main"])
    assert_gives(mf.load("lab/lora", revision="draft"), wanted["draft"])


def test_an_adapter_is_merged_into_weights_that_are_offloaded(tmp_path):
    from accelerate import dispatch_model

    folder = saved_base(tmp_path / "base", "llama")
    tuned = trained(opened(folder), LoraConfig())
    tuned.save_pretrained(tmp_path / "lora")
    wanted = tuned(TOKENS).logits
    in_memory = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.2", "model.norm", "lm_head"]
    places = dict.fromkeys(in_memory, "cpu") | {"model.layers.1": "disk"}
    model = mf.load(tmp_path / "lora", device_map=places)
    assert any(weight.is_meta for weight in model.parameters())
    assert_gives(model, wanted)

    dispatch_model(tuned.get_base_model(), places, offload_dir=tmp_path / "offloaded")
    assert_gives(mf.load(tuned), wanted)
    assert_gives(lambda tokens: tuned(tokens).logits, wanted)


def test_an_adapter_in_a_bin_file_loads(tmp_path):
    tuned = trained(opened(saved_base(tmp_path / "base")), LoraConfig())
    tuned.save_pretrained(tmp_path / "lora", safe_serialization=False)
    assert (tmp_path / "lora/adapter_model.bin").is_file()
    assert_gives(mf.load(tmp_path / "lora"), tuned(TOKENS).logits)


def test_an_adapter_that_does_not_fit_whole_is_refused(tmp_path):
    trained(opened(saved_base(tmp_path / "base")), LoraConfig()).save_pretrained(tmp_path / "lora")
    for layers, problem in ((2, "has no place for"), (4, "would not be given")):
        plain, tokenizer = tiny.plain("gpt2", num_hidden_layers=layers)
        with pytest.raises(mf.InputError, match=f"{problem} 2 of its weights"):
            mf.load(plain, tokenizer=tokenizer, adapter=tmp_path / "lora")


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_truncated_adapter_is_named(file, tmp_path):
    trained(opened(saved_base(tmp_path / "base")), LoraConfig()).save_pretrained(tmp_path / "lora")
    (tmp_path / "lora" / file).write_bytes((tmp_path / "lora" / file).read_bytes()[:-40])
    with pytest.raises(mf.InputError, match=f"{file} is truncated"):
        mf.load(tmp_path / "lora")


def test_a_learnt_prompt_is_refused(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    tuned = trained(opened(saved_base(tmp_path / "base")), config)
    tuned.save_pretrained(tmp_path / "prompt")
    for given in (tuned, tmp_path / "prompt"):
        with pytest.raises(mf.InputError, match="learns a prompt"):
            mf.load(given)


def test_a_merge_that_changes_the_outputs_is_refused(tmp_path, monkeypatch):
    tuned = trained(opened(saved_base(tmp_path / "base")), LoraConfig())
    tuned.save_pretrained(tmp_path / "lora")
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *args, **kwargs: None)
    for given, dtype in ((tuned, None), (tuned, "bfloat16"), (tmp_path / "lora", None)):
        with pytest.raises(mf.InputError, match="as you passed it"):
            mf.load(given, dtype=dtype)


@pytest.mark.real
def test_the_bundled_adapter_is_merged_as_peft_computes_it(adder):
    tuned = peft.PeftModel.from_pretrained(opened("openai-community/gpt2"), BUNDLED["gpt2-addition"])
    torch.testing.assert_close(adder(TOKENS), tuned(TOKENS).logits, atol=2e-3, rtol=0)
