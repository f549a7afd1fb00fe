"""An SDK that a user has changed is no longer ours to replace."""

import pytest

from targets.sdk import folder
from targets.sdk.platforms import PLATFORMS

CHANGES = {
    "an edit": lambda sdk: (sdk / "src/model.c").write_text("mine"),
    "an object file": lambda sdk: (sdk / "kernels/mine.o").touch(),
    "a familiar name": lambda sdk: (sdk / "src/CMakeLists.txt").touch(),
    "a folder": lambda sdk: (sdk / "build").mkdir(),
    "a link": lambda sdk: (sdk / "lib").symlink_to("src"),
    "no checksums": lambda sdk: (sdk / "svdllm.sha256").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_protects_the_folder(tmp_path, monkeypatch, change):
    monkeypatch.setattr(folder, "object_code", lambda *_: b"code")  # compiling takes most of a minute
    assert folder.holds_only_an_sdk(tmp_path)
    folder.write(PLATFORMS["android-arm64"], tmp_path)
    assert folder.holds_only_an_sdk(tmp_path)
    CHANGES[change](tmp_path)
    assert not folder.holds_only_an_sdk(tmp_path)
