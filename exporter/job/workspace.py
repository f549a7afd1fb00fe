"""The folder in which an export keeps its progress, so that the same command resumes after a kill."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from exporter import GateError
from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.outputs import shortened
from exporter.job.progress import track
from runtime_cpu.errors import InputError, require

_WORK_PER_SAVE = 30  # a loop works for this many times as long as its last save took, before it saves again
_LOCK = "svdllm-export.lock"
_PROGRESS = "svdllm-progress-"  # and the key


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
        path = self.folder / str(name)
        try:
            return load_file(path)
        except SafetensorError as error:  # as after a power cut; an InputError drops the progress
            raise InputError(f"the progress in {path} is damaged ({error}); run the command again") from error

    def discard(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)

    @contextmanager
    def scratch(self, name: str) -> Iterator[Path]:
        """An empty folder for files that are no use to a resumed export."""
        scratch = self / name
        scratch.discard()  # that of an export that was killed
        scratch.folder.mkdir(parents=True)
        try:
            yield scratch.folder
        finally:
            scratch.discard()

    def once(self, name: str, make: Callable[[], Tensors]) -> Tensors:
        """The result of `make`, from the saved progress if it is there."""
        if not self._saved_everywhere([name])[0]:
            self.save(name, make())
        return self.load(name)

    def steps(self, label: str, count: int, state: Tensors, random: torch.Generator | None = None) -> Iterator[int]:
        """The steps of a loop that are still to do. The loop changes `state` in place; this saves and restores it."""
        saved = self._saved_everywhere([_checkpoint(step) for step in range(count + 1)])
        last_saved = max((step for step in range(count + 1) if saved[step]), default=0)
        if last_saved:
            self._restore(_checkpoint(last_saved), state, random)
        next_save_time = 0.0
        for step in track(range(last_saved, count), label):
            yield step
            began = time.monotonic()
            due = began >= next_save_time or step + 1 == count
            if not cluster.total(torch.tensor(int(due))):  # all processes save if any is due
                continue
            random_state = {"random": random.get_state()} if random else {}
            self.save(_checkpoint(step + 1), state | random_state)
            cluster.total(torch.tensor(0))  # every process has the new state before any drops the old
            (self.folder / _checkpoint(last_saved)).unlink(missing_ok=True)
            last_saved = step + 1
            next_save_time = began + _WORK_PER_SAVE * (time.monotonic() - began)

    def _saved_everywhere(self, names: list[str]) -> list[bool]:
        """For each name, whether every process has saved it."""
        saved_here = torch.tensor([int((self.folder / name).exists()) for name in names])
        return (cluster.total(saved_here) == cluster.world()).tolist()

    def _restore(self, name: str, state: Tensors, random: torch.Generator | None) -> None:
        saved = self.load(name)
        for key, value in state.items():
            value.detach().copy_(saved[key])
        if random:
            random.set_state(saved["random"].clone())


def _checkpoint(steps_done: int | str) -> str:
    return f"after-{steps_done}"


def work_folder(output: Path) -> Path:
    return output.with_name(f".{shortened(output.name)}.work{cluster.rank() or ''}")


@contextmanager
def workspace(output: Path, key: str) -> Iterator[Workspace]:
    """Progress under another key is dropped. The folder outlives only an export that was interrupted."""
    root = work_folder(output)
    work = Workspace(root / f"{_PROGRESS}{key}")
    with _locked(root, output):
        for other in list(root.glob(f"{_PROGRESS}*")):
            if other != work.folder:
                shutil.rmtree(other)
        work.folder.mkdir(exist_ok=True)
        try:
            yield work
        except BaseException as error:
            resumable = not isinstance(error, InputError | GateError) and any(work.folder.rglob(_checkpoint("*")))
            if not resumable:
                work.discard()
            raise
        work.discard()


@contextmanager
def _locked(root: Path, output: Path) -> Iterator[None]:
    """Hold the work folder. It may have the user's files too, so it is removed only if it is left empty."""
    usable = not os.path.lexists(root) or (root.is_dir() and not root.is_symlink())
    require(usable, f"{root} is in the way of the export's work folder; move it, or choose another -o")
    root.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another export is writing {output}") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                (root / _LOCK).unlink()
                root.rmdir()
