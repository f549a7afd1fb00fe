"""Checkpoints, adapters and calibration data in the forms that users have them."""

import csv
import json
import shutil
from fractions import Fraction

import datasets
import peft
import pytest
import torch
import transformers
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

import runtime_cpu
from exporter.data.passages import read_passages
from exporter.models import checkpoint as checkpoints
from exporter.models.source import open_source
from runtime_cpu import InputError
from targets.bench.latency import logit_error
from tests import tiny

IDS = tiny.token_ids(40)
TEXTS = [tiny.text(3, seed) + ' "quoted", 007;\n' for seed in range(5)]
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text in TEXTS]


def logits(model):
    return tiny.pytorch_logits(open_source(model).read(), IDS)


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_checkpoints(copy, dtype):
    tensors = {name: value.to(dtype) for name, value in load_file(copy / "model.safetensors").items()}
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    assert logit_error(logits(copy), tiny.transformers_logits(copy, IDS)) < 0.002


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files_give_tensors_and_never_objects(copy, zipped):
    wanted, tensors = (
        logits(copy),
        {name: value.clone() for name, value in load_file(copy / "model.safetensors").items()},
    )
    (copy / "model.safetensors").unlink()
    torch.save(tensors, copy / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert (logits(copy) == wanted).all()
    torch.save(tensors | {"extra": Fraction(1, 2)}, copy / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match="objects are never loaded"):
        logits(copy)


@pytest.mark.parametrize(
    "settings",
    [
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "alpha_pattern": {"up_proj": 3},
            "rank_pattern": {"q_proj": 2},
        },
        {"target_modules": ["q_proj", "down_proj"], "use_dora": True, "modules_to_save": ["norm"]},
        {"target_modules": ["embed_tokens", "v_proj"]},
    ],
)
def test_an_adapter_is_merged_as_peft_runs_it(export, checkpoint, tmp_path, settings):
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, **settings))
    for parameter in adapted.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(tmp_path / "adapter")
    wanted = adapted(torch.tensor([IDS])).logits[0].detach().numpy()
    assert logit_error(logits(checkpoint), wanted) > 0.02
    assert (
        logit_error(runtime_cpu.load(export(tmp_path / "adapter", bits=16, ratio=0)["path"]).logits(IDS), wanted)
        < 0.003
    )


def test_a_revision_reaches_the_hub_and_its_refusals_name_the_fix(checkpoint, monkeypatch):
    with pytest.raises(InputError, match="unset HF_HUB_OFFLINE"):
        open_source("nobody/nothing")

    def hub(model, revision, **_):
        if model == "some/gated":
            raise errors.GatedRepoError.__new__(errors.GatedRepoError)
        return checkpoint if revision == "v2" else "missing"

    monkeypatch.setattr(checkpoints, "snapshot_download", hub)
    assert len(open_source("some/model", "v2").read().blocks) == 2
    with pytest.raises(InputError, match=r"accept its terms.*HF_TOKEN"):
        open_source("some/gated")


ROWS = {
    "text": ([{"id": 1, "Text": text} for text in TEXTS], TEXTS),
    "messages": ([{"messages": chat} for chat in CHATS], CHATS),
    "sharegpt": (
        [
            {"conversations": [{"from": "human", "value": q["content"]}, {"from": "gpt", "value": a["content"]}]}
            for q, a in CHATS
        ],
        CHATS,
    ),
    "alpaca": ([{"instruction": q["content"], "input": "", "output": a["content"]} for q, a in CHATS], CHATS),
}


@pytest.mark.parametrize("schema", ROWS)
def test_every_schema_in_every_container(tmp_path, schema):
    rows, wanted = ROWS[schema]
    (tmp_path / "a [1].json").write_text(json.dumps(rows, indent=1), "utf-8-sig")
    (tmp_path / "b.JSONL").write_text("".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows))
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "c.parquet")
    for name, separator in (("d.csv", ","), ("e.csv", ";"), ("f.tsv", "\t")):
        with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=separator)
            writer.writeheader()
            writer.writerows(
                {key: json.dumps(x) if isinstance(x, list) else x for key, x in row.items()} for row in rows
            )
    for path in tmp_path.iterdir():
        assert read_passages(path) == wanted, path.name
    (tmp_path / "README.md").write_text("About the data")
    assert read_passages(tmp_path) == wanted * 6


def test_a_hub_dataset_is_streamed(monkeypatch):
    def load(path, **options):
        assert (path, options) == ("some/data", {"name": "en", "split": "validation", "streaming": True})
        while True:
            yield {"text": "x" * 10**6}

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert 10 < len(read_passages("some/data:en:validation")) < 100


def test_unknown_columns_are_named(tmp_path):
    (tmp_path / "a.csv").write_text("title,words\na,b\n")
    with pytest.raises(InputError, match="it has title, words"):
        read_passages(tmp_path / "a.csv")


def test_one_column_keeps_its_commas_and_an_unknown_role_is_named(tmp_path):
    (tmp_path / "a.csv").write_text('text\none, two\n"three, four"\n')
    assert read_passages(tmp_path / "a.csv") == ["one, two\n\n", "three, four\n\n"]
    (tmp_path / "a.jsonl").write_text('{"messages": [{"role": "usr", "content": "hi"}]}')
    with pytest.raises(InputError, match="record 1: the role 'usr'"):
        read_passages(tmp_path / "a.jsonl")
