"""The work folder removes only what it made, and spilling survives a full disk."""

import os
import resource

import pytest
import torch

from exporter.job import memory
from exporter.job.workspace import work_folder, workspace
from runtime_cpu import InputError


def test_a_users_folder_of_the_same_name_keeps_its_files(tmp_path):
    root = work_folder(tmp_path / "model")
    (root / "mine").mkdir(parents=True)
    (root / "lock").write_text("mine")
    with workspace(tmp_path / "model", "key") as work:
        work.save("values", {"x": torch.ones(2)})
    assert sorted(path.name for path in root.iterdir()) == ["lock", "mine"]
    assert (root / "lock").read_text() == "mine"


def test_a_file_in_the_way_is_refused(tmp_path):
    work_folder(tmp_path / "model").write_text("mine")
    with pytest.raises(InputError, match="in the way"), workspace(tmp_path / "model", "key"):
        pass


def test_a_loop_resumes_only_under_its_own_key(tmp_path):
    def first_step(key):
        steps = []
        with pytest.raises(KeyboardInterrupt), workspace(tmp_path / "model", key) as work:
            for step in work.steps("", 9, {"x": torch.ones(2)}):
                steps.append(step)
                if len(steps) == 2:
                    raise KeyboardInterrupt
        return steps[0]

    assert [first_step(key) for key in "aaba"] == [0, 1, 0, 0]


def test_damaged_progress_is_dropped(tmp_path):
    with pytest.raises(InputError, match="is damaged"), workspace(tmp_path / "model", "key") as work:
        (work.folder / "after-1").touch()
        list(work.steps("", 2, {}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("system", ["as it is", "without fallocate"])
def test_a_spilled_tensor_has_its_disk_blocks_from_the_start(tmp_path, monkeypatch, system):
    if system == "without fallocate":
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    allocated = []
    from_file = torch.from_file

    def measured(name, **options):
        allocated.append(512 * next(tmp_path.iterdir()).stat().st_blocks)
        return from_file(name, **options)

    monkeypatch.setattr(torch, "from_file", measured)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with memory.limited_to(1000, tmp_path):
        memory.room((300, 1000), torch.float32)
        assert allocated[0] >= 1_200_000
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with pytest.raises(OSError, match=r"cannot spill 1\.2 MB"):
                memory.room((300, 1000), torch.float32)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
