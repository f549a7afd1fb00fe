"""Checksums, and what `--overwrite` may replace."""

import os
import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

import runtime_cpu
from runtime_cpu import InputError
from runtime_cpu.loading import inspect
from targets.gguf import file as gguf
from targets.registry import TARGETS, get_target
from tests import tiny

EDITABLE = {"onnx": "genai_config.json", "hf": "generation_config.json"}
NOT_FINITE = [
    ("blk.0.up.0.1.scale", b"\xff\xff"),
    ("embedding.0.scale", b"\x80\x7f"),
    ("blk.1.down.bias", np.float16("-inf").tobytes()),
    ("final.rotated_gain", np.float16("nan").tobytes()),
    ("blk.0.cache.mix", np.float32("inf").tobytes()),
]


def with_last_number(path, name, number):
    gguf.write(tiny.random_bundle(), path)
    tensor = next(tensor for tensor in GGUFReader(path, "r+").tensors if tensor.name == name)
    tensor.data.reshape(-1).view(np.uint8)[-len(number) :] = list(number)
    return path


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def exports(export, gguf_path, onnx_path):
    paths = {"gguf": gguf_path, "onnx": onnx_path}
    paths["hf"] = export(target="hf", ratio=0.3)["path"]
    paths["llama.cpp"] = export(target="llama.cpp", bits=8)["path"]
    return {target: Path(path) for target, path in paths.items()}


@pytest.fixture
def copy_of(exports, tmp_path):
    def copy(target):
        copier = shutil.copytree if exports[target].is_dir() else shutil.copyfile
        return copier(exports[target], tmp_path / target)

    return copy


@pytest.mark.parametrize("target", TARGETS)
def test_any_flipped_bit_fails_inspection_and_protects_the_output(copy_of, target):
    path = copy_of(target)
    rng = np.random.default_rng(0)
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.name not in (EDITABLE[target], "svdllm.sha256"))
    for file in files:
        size = file.stat().st_size
        in_header = rng.integers(min(size, 2000), size=60 // len(files))
        for offset in (0, size // 2, size - 1, *in_header):
            flip(file, offset)
            with pytest.raises(InputError):
                inspect(path)
            assert not get_target(target).replaces(path)
            flip(file, offset)
    assert inspect(path)["checksums"] == "verified"
    assert get_target(target).replaces(path)


@pytest.mark.parametrize("target", ["gguf", "llama.cpp"])
def test_a_files_checksum_is_the_documented_crc(copy_of, target):
    path = copy_of(target)
    content = path.read_bytes()
    start = content.index(b"svdllm.checksum") + len("svdllm.checksum") + 4
    assert GGUFReader(path).fields["svdllm.checksum"].contents() == zlib.crc32(content[:start] + content[start + 4 :])
    path.write_bytes(content.replace(b"svdllm.checksum", b"svdllm.checksun"))
    with pytest.raises(InputError, match="checksum is missing"):
        inspect(path)


@pytest.mark.parametrize("target", EDITABLE)
def test_sha256sum_checks_a_folder_whose_size_was_predicted(tmp_path, target):
    bundle = tiny.random_bundle("f16")
    folder = tmp_path / "model"
    get_target(target).write(bundle, folder)
    checked = subprocess.check_output([tiny.program("sha256sum"), "-c", "svdllm.sha256"], cwd=folder, text=True)
    assert checked.count(": OK") == len(list(folder.iterdir())) - 1
    assert get_target(target).predict(bundle)["file_bytes"] == sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize(("target", "name"), EDITABLE.items())
def test_edited_settings_are_reported_and_kept(copy_of, target, name):
    folder = copy_of(target)
    (folder / name).write_text((folder / name).read_text().replace("{", '{"mine": 1,', 1))
    assert inspect(folder)["checksums"] == f"verified, except for an edited {name}"
    assert np.isfinite(runtime_cpu.load(folder).logits([3, 4])).all()
    assert not get_target(target).replaces(folder)


@pytest.mark.parametrize("content", [b"", b"\xff\n", b"0" * 64 + b"  ../secret\n"])
def test_a_damaged_list_of_digests_is_named(copy_of, content):
    folder = copy_of("hf")
    (folder / "svdllm.sha256").write_bytes(content)
    with pytest.raises(InputError, match=r"svdllm\.sha256 is (empty|damaged)"):
        inspect(folder)
    assert not get_target("hf").replaces(folder)


def test_damaged_onnx_weights_do_not_load(copy_of):
    folder = copy_of("onnx")
    flip(folder / "model.onnx.data", 1000)
    with pytest.raises(InputError, match=r"model\.onnx\.data does not match its checksum"):
        runtime_cpu.load(folder)


@pytest.mark.parametrize(("name", "number"), NOT_FINITE)
def test_loading_refuses_numbers_that_are_not_finite(tmp_path, name, number):
    with pytest.raises(InputError, match=f"{name} holds values that are not finite"):
        runtime_cpu.load(with_last_number(tmp_path / "model.gguf", name, number))


@pytest.mark.parametrize("target", EDITABLE)
def test_a_folder_with_anything_added_is_kept(copy_of, target):
    folder = copy_of(target)
    replaces = get_target(target).replaces
    (folder / "model-best.safetensors").touch()
    assert not replaces(folder)
    (folder / "model-best.safetensors").unlink()
    (folder / "tokenizer.json").unlink()
    assert replaces(folder)
    (folder / "tokenizer.json").mkdir()
    assert not replaces(folder)


@pytest.mark.parametrize("target", TARGETS)
def test_what_is_not_ours_is_kept(tmp_path, target):
    writer = GGUFWriter(tmp_path / "llama.gguf", "llama")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/model.onnx").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    assert [path.name for path in tmp_path.iterdir() if get_target(target).replaces(path)] == []
    (tmp_path / "empty").mkdir()
    assert get_target(target).replaces(tmp_path / "empty") == (target in EDITABLE)
