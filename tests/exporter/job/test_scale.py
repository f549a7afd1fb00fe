"""Resuming, spilling, several processes, and other devices."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from exporter import pipeline
from exporter.job import memory
from exporter.job.workspace import workspace
from runtime_cpu import InputError


@pytest.fixture
def staged(checkpoint, text_file):
    def run(output, *stage, launcher=(), **options):
        options = {
            "model": str(checkpoint),
            "calibration": str(text_file),
            "output": str(output),
            "bits": 2,
            "steps": 12,
        } | options
        command = [sys.executable, *launcher, "-m", "tests.staged", json.dumps(options), *stage]
        result = subprocess.run(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3])
        assert result.returncode == (-signal.SIGKILL if stage else 0)
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run


def test_a_killed_export_resumes_to_the_same_bytes(staged, tmp_path):
    staged(tmp_path / "whole.gguf", method="svd-llm")
    for stage in ("inputs", "original", "factors", "teacher", "v", "fitting", "tuning", "drafts"):
        staged(tmp_path / "killed.gguf", stage, method="svd-llm")
    (last,) = staged(tmp_path / "killed.gguf", method="svd-llm")
    assert (last["solved"], last["trained"]) == (0, 0)
    assert (tmp_path / "killed.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["killed.gguf", "whole.gguf"]


def test_progress_belongs_to_one_model_text_and_set_of_options(export, checkpoint, text_file, tmp_path, monkeypatch):
    keys = []

    def note(_output, key):
        keys.append(key)
        raise KeyboardInterrupt

    def attempt(**options):
        with pytest.raises(KeyboardInterrupt):
            export(**{"bits": 2, **options})

    monkeypatch.setattr(pipeline, "workspace", note)
    (other := tmp_path / text_file.name).write_text(text_file.read_text().replace("fox", "river"))
    for options in ({}, {}, {"seed": 1}, {"bits": 3}, {"ratio": 0.3}, {"effort": "max"}, {"calibration": other}):
        attempt(**options)
    (checkpoint / "model.safetensors").touch()
    attempt()
    assert keys[0] == keys[1]
    assert len(set(keys)) == len(keys) - 1


def test_two_exports_cannot_share_an_output(export, tmp_path):
    with workspace(tmp_path / "model", "other"), pytest.raises(InputError, match="another export is writing"):
        export(bits=2, output=tmp_path / "model")


def test_two_processes_share_the_work_and_match_one(staged, tmp_path):
    (alone,) = staged(tmp_path / "one.gguf", steps=40)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29617"]
    for name, options in (("two.gguf", {}), ("sharded.gguf", {"memory": "600kB"})):
        both = staged(tmp_path / name, launcher=launcher, steps=40, **options)
        assert [each["perplexity"] for each in both if each["perplexity"]] == pytest.approx(
            [alone["perplexity"]], rel=0.02
        )
        for each in both:
            assert each["trained"] == alone["trained"] / 2
            assert 0.35 < each["solved"] / alone["solved"] < 0.65


@pytest.mark.parametrize("bits", [2, 16])
def test_spilling_and_streaming_change_no_byte(export, brief_training, monkeypatch, bits):
    roomy, mapped, from_file = export(bits=bits, effort="standard"), [], torch.from_file
    monkeypatch.setattr(torch, "from_file", lambda *a, **k: mapped.append(a) or from_file(*a, **k))
    tight = export(bits=bits, effort="standard", memory="100kB")
    assert mapped
    assert Path(tight["path"]).read_bytes() == Path(roomy["path"]).read_bytes()


def test_too_little_memory_is_refused_before_any_work(export, monkeypatch):
    with pytest.raises(InputError, match="give --calibration"):
        export(calibration=None, memory="100kB")
    monkeypatch.setattr(memory, "capacity", lambda _: 10**8)
    with pytest.raises(InputError, match=r"needs 0\.6 GB of memory"):
        export()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_cuda_matches_the_cpu(export, brief_training):
    scores = [export(bits=2, effort="standard", device=device)["perplexity"] for device in ("cuda", "cpu")]
    assert scores[0] == pytest.approx(scores[1], rel=0.03)
