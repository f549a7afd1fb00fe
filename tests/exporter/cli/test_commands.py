"""The installed programs, as users run them."""

import json
from importlib.metadata import version

import pytest

import runtime_cpu
from exporter.cli.shared import printable
from tests.programs import command, figures


def test_export_prints_its_summary(checkpoint, text_file, tmp_path):
    options = ["--target", "gguf", "--bits", "2", "--effort", "none", "--calibration", text_file]
    result = command("svdllm-export", checkpoint, *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["tiny-2bit.gguf"]
    for expected in ("bits per", "removed", "bytes per token", "KL", "top-1", "tokens/s", "Reply", "llama.cpp"):
        assert expected in result.stdout
    assert result.stdout.endswith("svdllm run tiny-2bit.gguf\n")


def test_a_missed_gate_exits_1_with_its_figures(checkpoint, text_file, tmp_path):
    options = ["--bits", "2", "--effort", "none", "--calibration", text_file, "--max-kl", "0", "--json"]
    result = command("svdllm-export", checkpoint, *options, cwd=tmp_path)
    assert (result.returncode, json.loads(result.stdout)["passed"]) == (1, False)
    assert result.stderr.splitlines()[-1].startswith("error: the KL divergence")


@pytest.mark.parametrize("target", [0, 1], ids=["gguf", "onnx"])
def test_commands_take_either_target(two_bit, text_file, target):
    exported = two_bit["outputs"][target]
    path, model = exported["path"], runtime_cpu.load(exported["path"])
    assert figures("svdllm", "inspect", path).items() <= exported.items()
    assert (
        1 < figures("svdllm", "eval", path, "--text", text_file, "--context", "64", "--windows", "4")["perplexity"] < 9
    )
    bench = figures("svdllm", "bench", path, "--prompt", "16", "--generate", "8", "--depth", "0", "--depth", "70")
    assert bench["verified"]
    assert min(bench[key] for key in ("prefill_tokens_per_second", "decode_tokens_per_second", "peak_rss_bytes")) > 0
    assert [run["depth"] for run in bench["runs"]] == [0, 70]
    reply = command("svdllm", "run", path, "-p", "the fox", "-n", "12", "--temperature", "0")
    assert reply.stdout == printable("".join(model.reply("the fox", max_new_tokens=12, temperature=0))) + "\n"


def test_chat_remembers_its_turns_and_outlasts_the_context(gguf_path):
    model, messages, wanted = runtime_cpu.load(gguf_path), [], ""
    for line in ("the fox", "a robot"):
        messages.append({"role": "user", "content": line})
        messages.append(
            {"role": "assistant", "content": "".join(model.chat(messages, max_new_tokens=9, temperature=0))}
        )
        wanted += messages[-1]["content"] + "\n"
    chat = command("svdllm", "run", gguf_path, "-n", "9", "--temperature", "0", input="the fox\n\n" + "a robot\n" * 12)
    assert chat.returncode == 0
    assert chat.stdout.startswith(printable(wanted))
    assert "oldest exchange" in chat.stderr


def test_bench_times_a_shape(checkpoint):
    small, large = (
        figures("svdllm", "bench", "--shape", checkpoint / "config.json", "--bits", bits, "--prompt", "8")
        for bits in "28"
    )
    assert small["verified"]
    assert small["file_bytes"] < large["file_bytes"]


def test_bad_input_is_one_line_and_status_2(gguf_path, text_file):
    for arguments in (
        ["svdllm", "run", text_file, "-p", "hello"],
        ["svdllm", "run", gguf_path, "-p", "word " * 500],
        ["svdllm", "eval", gguf_path, "--text", text_file],
        ["svdllm", "bench", gguf_path, "--threads", "0", "--prompt", "8"],
        ["svdllm-export", "--ratio", "2"],
    ):
        result = command(*arguments)
        assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1), result.stderr


def test_running_imports_neither_torch_nor_numba(gguf_path):
    script = (
        "import sys, exporter.cli; assert 'numpy' not in sys.modules; import runtime_cpu;"
        "list(runtime_cpu.load(sys.argv[1]).reply('a', max_new_tokens=3));"
        "print({'torch', 'numba', 'transformers'} & set(sys.modules))"
    )
    assert command("python", "-c", script, gguf_path).stdout == "set()\n"


@pytest.mark.parametrize("program", ["svdllm", "svdllm-export"])
def test_version_and_short_help(program):
    assert command(program, "--version").stdout == version("svdllm-export") + "\n"
    assert command(program, "-h").stdout == command(program, "--help").stdout != ""
