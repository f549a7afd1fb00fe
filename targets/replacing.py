"""Whether a path holds nothing but what an export wrote, so that `--overwrite` loses nothing else."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runtime_cpu.io.checksums import DIGESTS_FILE, is_unchanged, read_digests
from runtime_cpu.loading import inspect


def is_untouched_file(path: Path) -> bool:
    """True for an empty file, and for a GGUF file of either target that passes its checksum or is from before them."""
    with suppress(OSError, ValueError):
        return path.is_file() and (path.stat().st_size == 0 or bool(inspect(path)))
    return False


def is_untouched_folder(
    folder: Path, recognizes: Callable[[Path], bool], looks_untouched: Callable[[Path], bool]
) -> bool:
    """True for an empty folder, and for one that the target `recognizes` and whose every file matches its digest.

    `looks_untouched` decides for a folder that has no digests.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        entries = list(folder.iterdir())
        if not entries:
            return True
        if any(entry.is_symlink() or not entry.is_file() for entry in entries) or not recognizes(folder):
            return False
        digests = read_digests(folder)
        if not digests:
            return looks_untouched(folder)
        return all(is_unchanged(entry, digests) for entry in entries if entry.name != DIGESTS_FILE)
    return False
