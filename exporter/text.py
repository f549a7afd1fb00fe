"""Read a user's text file."""

from pathlib import Path

from runtime_cpu.errors import InputError, require

MAX_BYTES = 1 << 30


def read_text(path: Path) -> str:
    try:
        require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of 1 GiB; give a sample of it")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    require(text.strip(), f"{path} is empty")
    require("\0" not in text, f"{path} is not UTF-8 text (it has zero bytes); save it as UTF-8")
    return text
