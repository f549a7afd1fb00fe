"""svdllm run"""

import io
from dataclasses import replace

import pytest
import typer

import runtime_cpu
from exporter.cli import run
from runtime_cpu.loading import open_bundle
from tests import tiny


@pytest.fixture
def model(monkeypatch):
    bundle = tiny.random_bundle()
    template = "{{ [flag, name] | tojson if flag is defined }}" + tiny.TEMPLATE
    loaded = open_bundle(replace(bundle, vocabulary=replace(bundle.vocabulary, chat_template=template)), 1, 100)
    monkeypatch.setattr(runtime_cpu, "load", lambda *_: loaded)
    return loaded


@pytest.mark.parametrize("raw", [False, True])
def test_a_refused_line_leaves_the_chat_as_it_was(model, raw, monkeypatch, capsys):
    def chat(*lines):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\n".join(lines)), "utf-8"))
        run.command("model", tokens=5, temperature=0, raw=raw)
        return capsys.readouterr()

    output = chat(b"the fox", b"fox " * 200, b"\xff", b"x" * 10**6, b"the river")
    assert output.out == chat(b"the fox", b"the river").out
    assert [line.split()[0] for line in output.err.splitlines()] == ["error:"] * 3
    with pytest.raises(typer.Exit):
        chat(b"\xff")


def test_template_variables_are_json_or_else_text(model, monkeypatch):
    prompts = []
    monkeypatch.setattr(model, "generate", lambda ids, **_: prompts.append(model.decode(ids)) or iter([]))
    run.command("model", prompt="fox", template=["flag=false", "name=a=b"])
    assert prompts[-1].startswith('[false, "a=b"]<s><|user|>fox')
    with pytest.raises(runtime_cpu.InputError, match="KEY=VALUE"):
        run.command("model", prompt="fox", template=["flag"])
