"""No input, and nothing that we did not write, is accepted as an output."""

import resource
import shutil
from collections import namedtuple
from pathlib import Path

import pytest

from exporter.job.options import Options
from exporter.job.outputs import check_outputs, is_report, output_paths, report_bytes, set_aside
from runtime_cpu import InputError


@pytest.fixture
def earlier(onnx_path, tmp_path):
    return shutil.copytree(onnx_path, tmp_path / "earlier")


def check(path, inputs=(), report=None, overwrite=True):
    check_outputs({"onnx": path}, report, overwrite, inputs, 0)


def test_an_earlier_export_is_replaced_only_when_asked(earlier):
    check(earlier, [earlier.parent])
    with pytest.raises(InputError, match="pass --overwrite"):
        check(earlier, overwrite=False)


def test_an_input_is_known_under_any_name(earlier, tmp_path):
    (tmp_path / "alias").symlink_to(earlier)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tokenizer.json").symlink_to(earlier / "tokenizer.json")
    for source in (earlier, earlier / "tokenizer.json", tmp_path / "alias", tmp_path / "model"):
        with pytest.raises(InputError, match="would destroy the input"):
            check(earlier, [source])


def test_links_the_hub_cache_and_the_current_folder_stay(earlier, tmp_path, monkeypatch):
    for name, leads_to in (("link", earlier), ("loop", "loop"), ("dangling", "nowhere")):
        (tmp_path / name).symlink_to(leads_to)
        with pytest.raises(InputError, match="symbolic link"):
            check(tmp_path / name)
    with pytest.raises(InputError, match="Hugging Face cache"):
        check(shutil.copytree(earlier, tmp_path / "models--a--b/snapshots/c"))
    monkeypatch.chdir(earlier)
    with pytest.raises(InputError, match="current folder"):
        check(earlier)


def test_a_report_replaces_only_an_unchanged_report(tmp_path):
    model = tmp_path / "out/model"
    report = tmp_path / "report.html"
    report.write_bytes(report_bytes("<p>é</p>\n"))
    check(model, report=report)
    (tmp_path / "notes.txt").hardlink_to(report)
    with pytest.raises(InputError, match="would destroy the input"):
        check(model, [tmp_path / "notes.txt"], report)
    report.write_bytes(report.read_bytes().replace(b"<p>", b"<p>mine"))
    assert not is_report(report)
    with pytest.raises(InputError, match="not an earlier report"):
        check(model, report=report)
    for overlapping in (model, model / "report.html", model.parent):
        with pytest.raises(InputError, match="a file of its own"):
            check(model, report=overlapping)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (".", "no name of its own"),
        ("a/..", "no name of its own"),
        ("caf\udce9", "not UTF-8"),
        ("a\0", "NUL"),
        ("é" * 200, "at most"),
        ("loop/model", "no writable folder"),
    ],
    ids=range(6),
)
def test_odd_paths(tmp_path, monkeypatch, output, message):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    with pytest.raises(InputError, match=message):
        check(output_paths(Options(target="onnx", output=output), "tiny")["onnx"])


def test_a_result_is_set_aside_under_a_name_that_is_free_and_fits(tmp_path):
    (tmp_path / "a.new.gguf").symlink_to("nowhere")
    assert set_aside(tmp_path / "a.gguf", "new", [tmp_path / "a.new1.gguf"]).name == "a.new2.gguf"
    assert len(set_aside(tmp_path / ("é" * 127), "rejected").name.encode()) <= 255


@pytest.mark.parametrize("role", ["calibration", "recovery_data"])
def test_what_lies_in_a_folder_of_data_is_an_input(export, gguf_path, text_file, tmp_path, role):
    data = tmp_path / "data"
    (data / "deep").mkdir(parents=True)
    shutil.copy(text_file, data)
    model = shutil.copy(gguf_path, data / "deep/model.gguf")
    (data / "report.html").write_bytes(report_bytes("<p>"))
    for outputs in ({"output": model}, {"report": data / "report.html"}):
        with pytest.raises(InputError, match="would destroy the input"):
            export(overwrite=True, **outputs, **{role: data})


def test_overwrite_replaces_an_export_but_never_another_file(export, gguf_path, tmp_path):
    path = shutil.copy(gguf_path, tmp_path / "model.gguf")
    assert export(bits=4, output=path, overwrite=True)["settings"]["bits"] == 4
    path.write_text("mine")
    with pytest.raises(InputError, match="not an earlier gguf export"):
        export(bits=4, output=path, overwrite=True)
    assert path.read_text() == "mine"


def test_overwrite_replaces_an_export_but_never_another_folder(export, onnx_path, tmp_path):
    folder = shutil.copytree(onnx_path, tmp_path / "model")
    assert export(bits=4, target="onnx", output=folder, overwrite=True)["settings"]["bits"] == 4
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not an earlier onnx export"):
        export(bits=4, target="onnx", output=folder, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_disk_that_is_already_full(refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    refused("no space in", bits=4)


@pytest.mark.parametrize("target", ["gguf", "onnx"])
def test_a_write_that_fails_halfway_leaves_nothing(export, tmp_path, target):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            export(bits=16, ratio=0, target=target, output=tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.iterdir())
