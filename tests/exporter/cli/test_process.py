"""Odd arguments and odd streams: a command works, or prints one error line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from exporter.cli.process import as_program
from tests.programs import command

SVDLLM = Path(sys.executable).with_name("svdllm")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("svdllm-export --size 1MB --size=2MB", "--size takes one value, but was given both 1MB and 2MB"),
        ("svdllm-export -o a --output b", "--output takes one value"),
        ("svdllm run model -p a -pb", "--prompt takes one value"),
        ("svdllm sdk --platform z80 --platform z80 -o a --json --json", "--platform must be one of"),
        ("svdllm run model --temperature nan", "--temperature must be a number"),
        (f"svdllm bench model --depth 1 --depth {10**30}", "out of range"),
        ("svdllm sdk --platform linux-arm64 -o loop", "not an earlier SDK"),
        ("svdllm sdk --platform linux-arm64 -o loop/sdk", "no writable folder"),
        ("svdllm inspect ~no-such-user/caf\udce9", "~no-such-user"),
    ],
    ids=range(9),
)
def test_refused_arguments(tmp_path, words, message):
    (tmp_path / "loop").symlink_to("loop")
    result = command(*words.split(), cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert line.startswith("error: ")
    assert message in line


def test_a_closed_pipe_ends_a_command_quietly(gguf_path):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([SVDLLM, "inspect", gguf_path], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_output_to_a_full_disk_is_one_error(gguf_path):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([SVDLLM, "inspect", gguf_path], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (1, "error: [Errno 28] No space left on device\n")


def test_an_ascii_terminal_takes_any_text():
    script = "from exporter.cli.process import as_program\nwith as_program(): print(input() + '\\xe9')"
    result = command("python", "-c", script, input="aé", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.stdout, result.stderr) == ("a???\n", "")


def test_pytorch_running_out_of_memory_is_one_error(capsys, monkeypatch):
    import torch

    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit, match="1"), as_program():
        torch.empty(2**60, dtype=torch.uint8)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: out of memory")
