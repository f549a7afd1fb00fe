import os

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

from unittest import mock

import pytest
from hypothesis import settings

import exporter
from exporter.job.options import EFFORTS, Effort
from tests import tiny

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(tiny.text(3000), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small Llama, trained for a moment so that compressing it has something to lose."""
    return tiny.save_model(tmp_path_factory.mktemp("llama") / "tiny", train_steps=150)


@pytest.fixture(scope="session")
def export(checkpoint, text_file, tmp_path_factory):
    """Export the small Llama, quickly unless told otherwise."""

    def run(model=checkpoint, **options):
        defaults = {"output": tmp_path_factory.mktemp("export") / "model", "calibration": text_file, "effort": "none"}
        with mock.patch(
            "exporter.evaluate.verification.measure_afresh", return_value={}
        ):  # a second each; test_commands runs it
            return exporter.export(model, **{**defaults, **options})

    return run


@pytest.fixture(scope="session")
def two_bit(export):
    """The summary of one 2-bit export to both targets."""
    return export(bits=2, target=["gguf", "onnx"])


@pytest.fixture(scope="session")
def gguf_path(two_bit):
    return two_bit["outputs"][0]["path"]


@pytest.fixture(scope="session")
def onnx_path(two_bit):
    return two_bit["outputs"][1]["path"]


@pytest.fixture
def brief_training(monkeypatch):
    monkeypatch.setitem(EFFORTS, "standard", Effort(EFFORTS["none"].fitting_windows, 60, 24))
