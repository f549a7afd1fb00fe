"""Checkpoints in the forms that users have them, sound and damaged."""

import json
import shutil
from fractions import Fraction

import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import save_file

from exporter.models import repository
from exporter.models.source import open_source
from runtime_cpu import InputError
from targets.bench.latency import logit_error
from tests import tiny
from tests.exporter.models.helpers import IDS, edit_tensors, logits, read_tensors

EMBEDDING = "model.embed_tokens.weight"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path):
    return tiny.save_model(tmp_path / "model")


@pytest.fixture
def tensors(model):
    return read_tensors(model / "model.safetensors")


def save_as_pytorch_file(model, content, **options):
    (model / "model.safetensors").unlink(missing_ok=True)
    torch.save(content, model / "pytorch_model.bin", **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_checkpoints(model, tensors, dtype):
    edit_tensors(model / "model.safetensors", {name: tensor.to(dtype) for name, tensor in tensors.items()})
    assert logit_error(logits(model), tiny.transformers_logits(model, IDS)) < 0.002


@pytest.mark.parametrize("stored", ["head only", "both, equal", "both, different"])
def test_a_tied_checkpoint_is_read_as_transformers_reads_it(model, tensors, stored):
    head = tensors[EMBEDDING].flip(0) if stored == "both, different" else tensors[EMBEDDING].clone()
    embedding = None if stored == "head only" else tensors[EMBEDDING]
    edit_tensors(model / "model.safetensors", {"lm_head.weight": head, EMBEDDING: embedding})
    assert logit_error(logits(model), tiny.transformers_logits(model, IDS)) < 0.002
    assert (open_source(model).read().head is None) == (stored != "both, different")


def test_pytorch_files_give_tensors_and_never_objects(model, tensors):
    wanted = logits(model)
    save_as_pytorch_file(model, tensors)
    assert (logits(model) == wanted).all()
    save_as_pytorch_file(model, tensors | {"extra": Fraction(1, 2)})
    with pytest.raises(InputError, match="objects are never loaded"):
        logits(model)


def test_a_pytorch_file_from_before_the_zip_format_is_refused_with_a_conversion_that_works(model, tensors):
    wanted = logits(model)
    save_as_pytorch_file(model, tensors, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"before PyTorch 1\.6.*torch\.save\(torch\.load\(FILE, 'cpu', weights_only"):
        logits(model)
    file = model / "pytorch_model.bin"
    torch.save(torch.load(file, "cpu", weights_only=False), file)
    assert (logits(model) == wanted).all()

    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"pytorch_model\.bin is damaged"):
        logits(model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (UP, None),
        (UP, 3),
        (UP, torch.zeros(0, 96)),
        (UP, torch.tensor(1.0)),
        (UP, torch.full((160, 96), 1e38)),
        (UP, torch.full((160, 96), -torch.inf)),
        (UP, torch.ones(160, 96, dtype=torch.int8)),
        (UP, torch.ones(160, 96, device="meta")),
        (UP, torch.ones(160, 96).to_sparse()),
        ("model.norm.weight", torch.full((96,), 1e5)),
    ],
)
def test_a_damaged_tensor_is_named(model, tensors, name, value):
    save_as_pytorch_file(model, tensors | {name: value})
    with pytest.raises(InputError, match=name):
        logits(model)


def test_shards_that_disagree_or_lie_elsewhere_are_refused(model, tensors):
    (model / "model.safetensors").rename(model / "model-1.safetensors")
    save_file({UP: -tensors[UP]}, model / "model-2.safetensors")
    for second, message in [("model-2.safetensors", f"{UP} is stored twice"), ("../x.safetensors", "outside")]:
        index = {"weight_map": {EMBEDDING: "model-1.safetensors", UP: second}}
        (model / "model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(InputError, match=message):
            logits(model)


def test_a_folder_in_the_cache_of_the_hub_has_its_models_name(model, tmp_path):
    snapshot = shutil.copytree(model, tmp_path / "models--some--Tiny-Llama" / "snapshots" / "12fd25f7")
    source = open_source(snapshot)
    assert source.name == "Tiny-Llama"
    assert source.folders == (snapshot,)


def test_a_revision_reaches_the_hub_and_its_refusals_name_the_fix(model, monkeypatch):
    with pytest.raises(InputError, match="unset HF_HUB_OFFLINE"):
        open_source("nobody/nothing")

    def hub(name, revision, **_):
        if name == "some/gated":
            raise errors.GatedRepoError.__new__(errors.GatedRepoError)
        return model if revision == "v2" else "missing"

    monkeypatch.setattr(repository, "snapshot_download", hub)
    assert len(open_source("some/model", "v2").read().blocks) == 2
    with pytest.raises(InputError, match=r"accept its terms.*HF_TOKEN"):
        open_source("some/gated")
