"""Several drafts take their places together, or not at all."""

import signal
from pathlib import Path

import pytest

from runtime_cpu import InputError
from runtime_cpu.io.files import put_together, user_path

OLD = {"file": "old", "folder/part": "old"}
NEW = {"file": "new", "folder/part": "new", "fresh": "new"}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def moves(tmp_path):
    for side, files in (("out", OLD), ("drafts", NEW)):
        (tmp_path / side / "folder").mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / side / name).write_text(text)
    return {tmp_path / "drafts" / name: tmp_path / "out" / name for name in ("fresh", "folder", "file")}


def before_moving(monkeypatch, draft, action):
    replace = Path.replace

    def interrupted(path, destination):
        if path == draft:
            action()
        return replace(path, destination)

    monkeypatch.setattr(Path, "replace", interrupted)


def fail(*_):
    raise OSError("refused")


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("failing", ["fresh", "folder", "file"])
def test_a_failure_puts_everything_back(moves, tmp_path, monkeypatch, failing, links):
    before_moving(monkeypatch, tmp_path / "drafts" / failing, fail)
    if not links:
        monkeypatch.setattr(Path, "hardlink_to", fail)
    with pytest.raises(OSError, match="refused"):
        put_together(moves)
    assert contents(tmp_path / "out") == OLD


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_until_all_have_arrived(moves, tmp_path, monkeypatch, number):
    before_moving(monkeypatch, tmp_path / "drafts/folder", lambda: signal.raise_signal(number))
    handler = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            put_together(moves)
    finally:
        signal.signal(number, handler)
    assert contents(tmp_path / "out") == NEW


def test_paths_as_users_type_them():
    assert user_path("~/notes") == Path.home() / "notes"
    assert user_path("~no-such-user/notes") == Path("~no-such-user/notes")
    for impossible in ("a\0b", "\ud800"):
        with pytest.raises(InputError, match="the path"):
            user_path(impossible)
