"""The checksums of an export: a CRC-32 inside a GGUF file, and a list of SHA-256 digests inside a folder."""

import hashlib
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

from runtime_cpu.errors import require
from runtime_cpu.io.gguf_reader import leading_entries

CHECKSUM_KEY = "svdllm.checksum"
CHECKSUM_BYTES = 4
DIGESTS_FILE = "svdllm.sha256"

VERIFIED = "verified"
ABSENT = "none"
"""What `inspect` reports of an export whose checksums all match, and of one that has none."""

_CHUNK_BYTES = 1 << 20
_DIGEST_LINE = re.compile(r"([0-9a-f]{64})  (\w[\w.-]*)")
_MISMATCH = "so it is damaged, or was changed after the export"


def file_crc(path: Path, checksum_offset: int) -> int:
    """The CRC-32 of all of a file's bytes but those of the checksum itself."""
    with path.open("rb") as file:
        crc = zlib.crc32(file.read(checksum_offset))
        file.seek(checksum_offset + CHECKSUM_BYTES)
        while chunk := file.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return crc


def verify_file(path: Path, expects_checksum: bool) -> str:
    entry = leading_entries(path).get(CHECKSUM_KEY)
    if entry is None:
        require(not expects_checksum, f"its checksum is missing, {_MISMATCH}")
        return ABSENT
    require(entry.value == file_crc(path, entry.offset), f"it does not match its checksum, {_MISMATCH}")
    return VERIFIED


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digests_text(digests: Mapping[str, str]) -> bytes:
    """In the format of `sha256sum`."""
    return "".join(f"{digests[name]}  {name}\n" for name in sorted(digests)).encode()


def write_digests(folder: Path) -> None:
    digests = {file.name: _digest(file) for file in folder.iterdir()}
    (folder / DIGESTS_FILE).write_bytes(_digests_text(digests))


def digests_bytes(names: Collection[str]) -> int:
    """The size of what `write_digests` adds to a folder of these files."""
    return len(_digests_text(dict.fromkeys(names, hashlib.sha256().hexdigest())))


def read_digests(folder: Path) -> dict[str, str]:
    """By file name. Empty for a folder that has no list."""
    if not (folder / DIGESTS_FILE).is_file():
        return {}
    digests = {}
    for line in (folder / DIGESTS_FILE).read_text("ascii", "replace").splitlines():
        match = _DIGEST_LINE.fullmatch(line)
        if match is None:
            raise ValueError(f"{DIGESTS_FILE} is damaged")
        digests[match[2]] = match[1]
    require(digests, f"{DIGESTS_FILE} is empty")
    return digests


def is_unchanged(file: Path, digests: Mapping[str, str]) -> bool:
    return file.is_file() and _digest(file) == digests.get(file.name)


def require_unchanged(file: Path, digests: Mapping[str, str]) -> None:
    require(file.exists(), f"{file.name} is missing")
    advice = f"if the change is yours, delete {DIGESTS_FILE}"
    require(is_unchanged(file, digests), f"{file.name} does not match its checksum, {_MISMATCH} ({advice})")


def verify_folder(folder: Path, editable: str) -> str:
    """`editable` names the file of settings that users are meant to change."""
    digests = read_digests(folder)
    if not digests:
        return ABSENT
    for name in sorted(digests.keys() - {editable}):
        require_unchanged(folder / name, digests)
    return VERIFIED if is_unchanged(folder / editable, digests) else f"{VERIFIED}, except for an edited {editable}"
