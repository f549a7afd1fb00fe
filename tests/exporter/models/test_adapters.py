"""Adapters, against the unmerged PEFT model that saved them."""

import json
import shutil
from functools import cache

import peft
import pytest
import torch
import transformers

import runtime_cpu
from exporter.models.source import open_source
from runtime_cpu import InputError
from targets.bench.latency import logit_error
from tests import families, tiny
from tests.exporter.models.helpers import IDS, edit_json, edit_tensors, logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = "llama"
UNTIED = "llama, untied, sharded"
BIASED = "llama, biases, yarn"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @cache
    def save(variant=TIED):
        return families.save(tmp_path_factory.mktemp("base") / "Tiny", variant)

    return save


def train(base, folder, vocab=None, save_embedding_layers="auto", **settings):
    """Move every trainable tensor, save the adapter, and return the PEFT model."""
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    tuned.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return tuned.eval()


def peft_logits(tuned, ids=IDS):
    with torch.no_grad():
        return tuned(torch.tensor([ids])).logits[0].numpy()


@pytest.fixture
def adapter(base, tmp_path):
    train(base(), tmp_path / "pirate")
    return tmp_path / "pirate"


BOTH = ["embed_tokens", "lm_head"]
PATTERNS = {"alpha_pattern": {"up_proj": 3, "^model.layers.1.mlp.down_proj": 20}, "rank_pattern": {"q_proj": 2}}
CASES = {
    "rsLoRA with patterns": (TIED, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "one layer": (TIED, {"layers_to_transform": 0}),
    "DoRA and norms": (TIED, {"use_dora": True, "modules_to_save": ["norm"]}),
    "DoRA with biases": (BIASED, {"use_dora": True, "bias": "lora_only"}),
    "DoRA on the embedding": (TIED, {"target_modules": BOTH, "use_dora": True}),
    "MiCA": (TIED, {"init_lora_weights": "mica"}),
    "NoRA": (TIED, {"init_lora_weights": "nora"}),
    "lora_bias alone": (TIED, {"target_modules": ["v_proj"], "lora_bias": True}),
    "all biases": (BIASED, {"lora_bias": True, "bias": "all", "modules_to_save": ["mlp"]}),
    "LayerNorm biases": ("opt", {"bias": "all", "modules_to_save": ["final_layer_norm"]}),
    "fused layers": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"], "lora_bias": True}),
    "a scaled embedding": ("gemma3", {"target_modules": ["embed_tokens"]}),
    "LoRA on the embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "LoRA on the head": (TIED, {"target_modules": ["lm_head"]}),
    "LoRA kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "a trained embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "a trained head": (TIED, {"modules_to_save": ["lm_head"]}),
    "both trained": (TIED, {"modules_to_save": BOTH}),
    "both trained, kept tied": (TIED, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    "tokens": (TIED, {"trainable_token_indices": IDS[:2]}),
    "tokens, untied": (UNTIED, {"trainable_token_indices": IDS[:2]}),
    "tokens of the head": (TIED, {"trainable_token_indices": {"lm_head": [7]}}),
    "tokens of each": (TIED, {"trainable_token_indices": {"embed_tokens": IDS[:2], "lm_head": [7]}}),
    "grown": (TIED, {"vocab": 360}),
    "grown, a trained embedding": (TIED, {"vocab": 360, "modules_to_save": ["embed_tokens"]}),
    "grown, a trained head": (TIED, {"vocab": 360, "modules_to_save": ["lm_head"]}),
    "grown, both trained": (UNTIED, {"vocab": 360, "modules_to_save": BOTH}),
    "grown, kept tied": (TIED, {"vocab": 360, "modules_to_save": BOTH, "ensure_weight_tying": True}),
    "grown, LoRA on the embedding": (TIED, {"vocab": 360, "target_modules": ["embed_tokens"]}),
    "grown, LoRA on the head": (TIED, {"vocab": 360, "target_modules": ["lm_head"]}),
    "grown, tokens": (TIED, {"vocab": 347, "trainable_token_indices": {"embed_tokens": [346]}}),
    "grown by its tokens alone": (
        TIED,
        {"vocab": 347, "trainable_token_indices": [346, 345], "save_embedding_layers": False},
    ),
    "padding cut off": (TIED, {"vocab": 341, "modules_to_save": ["lm_head"], "save_embedding_layers": False}),
}
STILL_TIED = {"LoRA kept tied", "both trained, kept tied", "tokens", "grown", "grown, kept tied", "grown, tokens"}


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_is_merged_as_peft_runs_it(base, tmp_path, case):
    variant, settings = CASES[case]
    tuned = train(base(variant), tmp_path, **settings)
    vocab = settings.get("vocab", 345)
    ids = [token % vocab for token in IDS] + [vocab - 2, vocab - 1]
    source = open_source(tmp_path)
    merged = source.read()
    assert logit_error(tiny.pytorch_logits(merged, ids), peft_logits(tuned, ids)) < 0.003
    assert source.tied == (merged.head is None)
    assert source.tied or case not in STILL_TIED


def test_added_tokens_reach_the_exported_file(export, base, tmp_path):
    tuned = train(base(), tmp_path, vocab=360, modules_to_save=["embed_tokens"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(base())
    tokenizer.add_tokens([f"<tool{number}>" for number in range(360 - len(tokenizer))])
    tokenizer.save_pretrained(tmp_path)
    model = runtime_cpu.load(export(tmp_path, bits=16, ratio=0)["path"])
    ids = tokenizer.encode("the <tool19> fox")
    assert 359 in ids
    assert model.encode("the <tool19> fox") == ids
    assert logit_error(model.logits(ids), peft_logits(tuned, ids)) < 0.003


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        (TIED, {"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        (TIED, {"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        (TIED, {"target_modules": ["lm_head"], "lora_bias": True}, "lm_head.bias"),
        (UNTIED, {"vocab": 360, "target_modules": ["embed_tokens"]}, "lacks the new rows of lm_head"),
    ],
)
def test_what_cannot_be_merged_is_named(base, tmp_path, variant, settings, message):
    train(base(variant), tmp_path, **settings)
    with pytest.raises(InputError, match=message):
        logits(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "q_proj has no lora_A or no lora_B"),
        ({f"{QUERY}.lora_A.weight": None, f"{QUERY}.lora_B.weight": None}, "q_proj but holds no tensors"),
        ({f"{QUERY}.lora_A.weight": torch.zeros(0)}, r"damaged: .*q_proj\.lora_A"),
        ({f"{QUERY}.lora_A.weight": torch.full((4, 96), torch.nan)}, r"lora_A\.weight holds values that are not"),
        ({f"{QUERY}.lora_B.weight": torch.zeros(192, 3)}, r"lora_B\.weight is \[192, 3\]"),
        ({f"{QUERY}.lora_E": torch.ones(4)}, "lora_E belongs to no feature"),
        ({"base_model.model.score.weight": torch.ones(2, 96)}, "no module score"),
    ],
)
def test_a_damaged_adapter_is_named(adapter, changes, message):
    edit_tensors(adapter / "adapter_model.safetensors", changes)
    with pytest.raises(InputError, match=message):
        logits(adapter)


@pytest.mark.parametrize("named", ["quantized", "/moved/away", "nobody/nothing", None])
def test_base_replaces_a_model_that_cannot_be_used(base, adapter, tmp_path, monkeypatch, named):
    wanted = logits(adapter)
    monkeypatch.chdir(tmp_path)
    edit_json(shutil.copytree(base(), tmp_path / "quantized") / "config.json", quantization_config={"bits": 4})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=named, revision="v2")
    with pytest.raises(InputError, match="--base"):
        open_source(adapter)
    assert (logits(adapter, base=base()) == wanted).all()
    assert open_source(adapter, base=base()).folders == (adapter, base())


@pytest.mark.parametrize("shape", [{"hidden_size": 48}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_a_base_of_another_shape_is_refused(adapter, tmp_path, shape):
    with pytest.raises(InputError, match=r"does not fit its base.*q_proj"):
        logits(adapter, base=tiny.save_model(tmp_path / "other", **shape))


def test_base_needs_an_adapter_and_is_not_one(base, adapter):
    with pytest.raises(InputError, match="--base is for an adapter"):
        open_source(base(), base=base())
    with pytest.raises(InputError, match="is an adapter itself"):
        open_source(adapter, base=adapter)


def test_a_folder_name_that_says_nothing_gains_that_of_the_base(adapter):
    assert open_source(adapter).name == "pirate"
    for name in ("adapter", "checkpoint-500", "lora_model", "Final"):
        assert open_source(shutil.copytree(adapter, adapter.with_name(name))).name == f"Tiny-{name}"


def test_an_adapters_own_template_and_stop_tokens_come_first(adapter):
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": 5}))
    (adapter / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|user|>", "chat_template": "old"}))
    assert open_source(adapter).vocabulary.chat_template == "old"
    (adapter / "chat_template.jinja").write_text("new")
    vocabulary = open_source(adapter).vocabulary
    assert vocabulary.chat_template == "new"
    assert vocabulary.stop_ids == (5, 1, 2, 3)
    assert vocabulary.special_tokens["eos_token"] == "<|user|>"
