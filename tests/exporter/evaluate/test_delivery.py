"""What happens between the last stage and the outputs' arrival."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from exporter.cli.export import _rows
from exporter.evaluate import delivery
from exporter.job.outputs import is_report
from runtime_cpu import InputError
from targets.registry import TARGETS, get_target

FLOATS = {"bits": 16, "ratio": 0}
FOLDERS = {"target": ["onnx", "hf"], **FLOATS}


def inodes(folder):
    return {path.name: path.stat().st_ino for path in folder.iterdir()}


def test_folders_are_replaced_together_or_not_at_all(export, tmp_path, monkeypatch):
    export(output=tmp_path, **FOLDERS)
    first = inodes(tmp_path)
    onnx, hf = export(output=tmp_path, overwrite=True, **FOLDERS)["outputs"]
    second = inodes(tmp_path)
    assert first.keys() == second.keys()
    assert not first.items() & second.items()

    def add_a_file_meanwhile(*_):
        Path(hf["path"], "notes.txt").write_text("mine")

    monkeypatch.setattr(delivery, "failure", add_a_file_meanwhile)
    summary = export(output=tmp_path, overwrite=True, **FOLDERS)
    assert [output["path"] for output in summary["outputs"]] == [onnx["path"] + ".new", hf["path"] + ".new"]
    assert second.items() <= inodes(tmp_path).items()
    assert Path(hf["path"], "notes.txt").read_text() == "mine"


def test_a_failed_report_leaves_no_model(export, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("no space")

    monkeypatch.setattr(delivery, "render_report", fail)
    with pytest.raises(OSError, match="no space"):
        export(output=tmp_path / "model.gguf", report=tmp_path / "report.html", **FLOATS)
    assert not list(tmp_path.glob("[!.]*"))


def test_overwrite_spares_the_inputs(export, checkpoint, text_file, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "tiny")
    text = shutil.copy(text_file, tmp_path / "notes.txt")
    for options in ({"output": model / "model.safetensors"}, {"output": text}, {"report": text}):
        with pytest.raises(InputError, match="would destroy the input"):
            export(model, calibration=text, overwrite=True, **FLOATS, **options)


def test_a_target_that_nothing_can_read(export, tmp_path, monkeypatch):
    toy = replace(
        get_target("gguf"),
        write=lambda _bundle, path: path.write_bytes(bytes(1234)),
        has_runtime=lambda: False,
        text_differences=lambda *_: ["<b>digits</b> split otherwise"],
    )
    monkeypatch.setitem(sys.modules, "toy_target", SimpleNamespace(TARGET=toy))
    monkeypatch.setitem(TARGETS, "onnx", "toy_target")
    summary = export(target="onnx", output=tmp_path / "toy", report=tmp_path / "report.html", **FLOATS)
    assert (summary["scored_in"], summary["file_bytes"]) == ("PyTorch", 1234)
    assert summary["kl_divergence"] == pytest.approx(0, abs=1e-5)
    rows = dict(_rows(summary))
    assert "llama" not in rows["Note"]
    assert "Next" not in rows
    assert rows["Text differs"] == "<b>digits</b> split otherwise"
    assert "&lt;b&gt;digits" in (tmp_path / "report.html").read_text()
    assert is_report(tmp_path / "report.html")
