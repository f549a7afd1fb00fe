"""Calibration text, from a file to windows of tokens."""

import json

import pytest
import torch

from exporter.data.calibration import read_corpus
from tests import tiny

VOCABULARY = tiny.random_bundle().vocabulary


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b" \n\n", "is empty"),
        ("a.txt", b"the fox", "needs at least 128"),
        ("a.txt", tiny.text(99).encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'\n{"messages": [{"role": "user"}]}', "record 1: expected"),
    ],
    ids=range(5),
)
def test_calibration_files(refused, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    refused(message, calibration=tmp_path / name)


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(text_file, tmp_path):
    (tmp_path / "saved.txt").write_text(text_file.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    clean, saved = (read_corpus(path, VOCABULARY, tiny.CONFIG, 0) for path in (text_file, tmp_path / "saved.txt"))
    assert torch.equal(clean.training, saved.training)
    assert not {tuple(row) for row in clean.held_out.tolist()} & {tuple(row) for row in clean.training.tolist()}


def test_chats_go_through_the_template(tmp_path):
    chat = {"messages": [{"role": "user", "content": tiny.text(2)}, {"role": "assistant", "content": tiny.text(2)}]}
    (tmp_path / "chat.jsonl").write_text((json.dumps(chat) + "\n") * 30)
    ids = read_corpus(tmp_path / "chat.jsonl", VOCABULARY, tiny.CONFIG, 0).training.flatten().tolist()
    assert {tiny.SPECIAL.index(token) for token in ("<|user|>", "<|assistant|>", "<|end|>")} <= set(ids)
