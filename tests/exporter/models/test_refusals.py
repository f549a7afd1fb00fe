"""A checkpoint that is damaged, or that we would compute wrongly, is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mixtral"}, "'mixtral' is not supported"),
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "opt", "do_layer_norm_before": False}, "do_layer_norm_before"),
        ({"model_type": "opt", "word_embed_proj_dim": 64}, "word_embed_proj_dim"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "code.Model"}}, "its own code"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic'"),
        ({"intermediate_size": 192}, "config.json implies"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.* belongs to no feature"),
        ({"tie_word_embeddings": False}, "has no tensor lm_head"),
    ],
)
def test_configs(refused, copy, change, message):
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | change))
    refused(message, model=copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_truncated_and_missing_model_files(refused, copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:200])
    refused("cannot read", model=copy)
    (copy / name).unlink()
    refused(f"has no {name}", model=copy)


def test_weights_that_are_not_finite(refused, copy):
    tensors = load_file(copy / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(tensors, copy / "model.safetensors")
    refused("up_proj.weight holds values that are not finite", model=copy)
