import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter
from hypothesis import given, settings
from hypothesis import strategies as st

import runtime_cpu
from runtime_cpu import InputError
from runtime_cpu.io import gguf_schema
from runtime_cpu.io.gguf_file import TensorType, read_gguf
from runtime_cpu.io.gguf_reader import GgufReader
from targets.gguf import file as gguf
from tests import tiny


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    gguf.write(tiny.mixed_bundle(), path)
    return path


def test_a_bundle_comes_back_whole_and_mapped(written):
    before, after = tiny.mixed_bundle(), read_gguf(written)
    assert (after.vocabulary, after.decoder.config) == (before.vocabulary, before.decoder.config)
    for (name, old), (new_name, new) in zip(*map(gguf_schema.to_tensors, (before, after)), strict=True):
        assert (name, old.shape, old.tobytes()) == (new_name, new.shape, new.tobytes())
    assert not any(matrix.codes.flags.owndata for matrix in after.decoder.blocks[0].matrices())
    assert gguf.size(before) == written.stat().st_size


def test_gguf_dump_reads_it(gguf_path):
    dump = subprocess.run(
        [Path(sys.executable).with_name("gguf-dump"), gguf_path], capture_output=True, text=True, check=True
    )
    for expected in (
        "general.architecture = 'svdllm'",
        "svdllm.format_version = 3",
        "blk.1.down.0.0.trellis",
        "chat_template",
    ):
        assert expected in dump.stdout
    assert max(len(tensor.name) for tensor in GGUFReader(gguf_path).tensors) < 64


def test_our_reader_agrees_with_the_librarys(written):
    theirs = GGUFReader(written)
    ours = GgufReader(written)
    wanted = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {entry.key: entry.value for entry in ours.entries()} == wanted
    for info, tensor in zip(ours.tensor_infos(), theirs.tensors, strict=True):
        assert (info.name, list(info.shape[::-1])) == (tensor.name, tensor.shape.tolist())
        assert (info.ggml_type, info.offset) == (tensor.tensor_type, tensor.data_offset - theirs.data_offset)
    assert all(kind == GGMLQuantizationType[kind.name] for kind in TensorType)


def test_a_foreign_file_is_refused_by_name(tmp_path):
    writer = GGUFWriter(tmp_path / "llama.gguf", "llama")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    (tmp_path / "empty").touch()
    for name, message in (
        ("llama.gguf", "architecture is 'llama'"),
        ("empty", "not a GGUF"),
        ("missing", "No such file"),
    ):
        with pytest.raises(InputError, match=message):
            runtime_cpu.load(tmp_path / name)


def test_a_later_format_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(gguf_schema, "FORMAT_VERSION", 4)
        gguf.write(tiny.random_bundle(), tmp_path / "model")
    with pytest.raises(InputError, match="format version is 4"):
        runtime_cpu.load(tmp_path / "model")


@pytest.mark.parametrize(
    "change", [{"hidden": 128}, {"vocab": 999}, {"heads": 16}, {"kv_heads": 0}, {"intermediate": 32}]
)
def test_shapes_that_contradict_the_config_are_refused(tmp_path, change):
    bundle = tiny.random_bundle()
    gguf.write(
        replace(bundle, decoder=replace(bundle.decoder, config=replace(tiny.FLAT_CONFIG, **change).with_blocks(2))),
        tmp_path / "model",
    )
    with pytest.raises(InputError, match="cannot open"):
        runtime_cpu.load(tmp_path / "model")


def test_an_index_out_of_range_is_refused(tmp_path):
    bundle = tiny.random_bundle()
    bundle.decoder.blocks[1].low_rank_cache.pairs[3] = 8
    gguf.write(bundle, tmp_path / "model")
    with pytest.raises(InputError, match="block 1 names a missing pair"):
        runtime_cpu.load(tmp_path / "model")


@given(share=st.floats(0, 0.999))
def test_a_truncated_file_is_refused(written, share):
    content, cut = written.read_bytes(), written.with_name("cut.gguf")
    cut.write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=r"truncated|not a GGUF"):
        runtime_cpu.load(cut)


@settings(max_examples=400)
@given(seed=st.integers(0, 2**32))
def test_a_damaged_header_is_refused_or_runs(written, seed):
    rng, content, damaged = np.random.default_rng(seed), bytearray(written.read_bytes()), written.with_name("bad.gguf")
    content[rng.integers(rng.choice([1300, 10000]))] = rng.choice([0, 1, 16, 32, 128, 255, rng.integers(256)])
    damaged.unlink(missing_ok=True)
    damaged.write_bytes(content)
    try:
        model = runtime_cpu.load(damaged, threads=1, context=64)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert model.logits([0, 5, 9]).shape == (3, model.engine.vocab)
