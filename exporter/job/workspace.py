"""The folder in which an export keeps its progress, so that the same command resumes after a kill."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from exporter import GateError
from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.progress import track
from runtime_cpu.errors import InputError

_WORK_PER_SAVE = 30  # times as long as the last save took


@dataclass(frozen=True)
class Workspace:
    folder: Path

    def __truediv__(self, name: str) -> Workspace:
        return Workspace(self.folder / name)

    def save(self, name: str | int, tensors: Tensors) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / "draft"
        try:
            save_file({key: value.detach().contiguous() for key, value in tensors.items()}, draft)
        except SafetensorError as error:
            raise OSError(f"cannot save progress in {self.folder}: {error}") from error
        draft.replace(self.folder / str(name))

    def load(self, name: str | int) -> Tensors:
        """Mapped from the file, on the CPU."""
        return load_file(self.folder / str(name))

    def discard(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def _everywhere(self, name: str) -> bool:
        return int(cluster.total(torch.tensor(int((self.folder / name).exists())))) == cluster.world()

    def once(self, name: str, make: Callable[[], Tensors]) -> Tensors:
        if not self._everywhere(name):
            self.save(name, make())
        return self.load(name)

    def steps(self, label: str, count: int, state: Tensors, random: torch.Generator | None = None) -> Iterator[int]:
        """The steps of a loop that are still to do. The loop changes `state` in place; this saves and restores it."""
        marks = torch.tensor([(self.folder / f"after-{step}").exists() for step in range(count + 1)]).int()
        done = max((step for step, found in enumerate(cluster.total(marks)) if found == cluster.world()), default=0)
        if done:
            saved = self.load(f"after-{done}")
            for key, value in state.items():
                value.detach().copy_(saved[key])
            if random:
                random.set_state(saved["random"].clone())
            del saved
        due = 0.0
        for step in track(range(done, count), label):
            yield step
            began = time.monotonic()
            if cluster.total(torch.tensor(int(began >= due or step + 1 == count))):
                self.save(f"after-{step + 1}", state | ({"random": random.get_state()} if random else {}))
                cluster.total(torch.tensor(0))  # every process has the new state before any drops the old
                (self.folder / f"after-{done}").unlink(missing_ok=True)
                done, due = step + 1, began + _WORK_PER_SAVE * (time.monotonic() - began)


def work_folder(output: Path) -> Path:
    return output.with_name(f".{output.name[:200]}.work{cluster.rank() or ''}")


@contextmanager
def workspace(output: Path, key: str) -> Iterator[Workspace]:
    """Progress under another key is dropped. The folder outlives only an export that was interrupted."""
    root = work_folder(output)
    (root / key).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another export is writing {output}") from None
    with lock:
        for other in root.iterdir():
            if other.is_dir() and other.name != key:
                shutil.rmtree(other)
        try:
            yield Workspace(root / key)
        except BaseException as error:
            if isinstance(error, InputError | GateError) or not any(root.rglob("after-*")):
                shutil.rmtree(root)
            raise
        shutil.rmtree(root)
