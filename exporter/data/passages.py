"""The one reader of text for calibration and evaluation: a file, a folder or a hub dataset, as a stream of passages."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from exporter.data.arrow_records import read_arrow_records, read_hub_records, read_parquet_records
from exporter.data.csv_records import read_csv_records
from exporter.data.json_records import has_known_field, looks_like_json, read_json_records
from exporter.data.layouts import Chat, read_record
from exporter.data.streams import CHUNK, COMPRESSED_SUFFIXES, MAX_FILE, FileTooLongError, read_chunks
from exporter.data.summary import Tally
from exporter.data.values import as_text
from exporter.job.options import Location
from exporter.job.reading import reading
from runtime_cpu.errors import InputError, require
from runtime_cpu.io.files import user_path

MAX_CHARACTERS = 1 << 25
"""Of a folder, or of a dataset's text. Only a text file given alone is read beyond this."""
MAX_RECORDS = 200_000
MAX_CHAT = 1 << 20
"""Characters. A chat is tokenized whole, which takes over 100 bytes for each."""

_TEXT = (".txt", ".text", ".md")
_JSON = (".json", ".jsonl", ".jsonlines", ".ndjson")
_CSV = (".csv", ".tsv")
_ARROW = (".arrow", ".feather")
_DATA = (*_TEXT, *_JSON, *_CSV, ".parquet", *_ARROW)
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar")
_DOCUMENTS = (".pdf", ".doc", ".docx", ".odt", ".xls", ".xlsx", ".ods")
_DESCRIPTIONS = ("readme.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HUB_DATASET = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(?::(?P<config>[\w.-]*)(?::(?P<split>\w+))?)?")
_START_CHUNKS = 32  # enough of a file to tell JSON from prose


@dataclass(frozen=True)
class Passage:
    content: str | Chat
    """A chat, or up to CHUNK characters of text, which the next passage may continue."""
    characters: int
    origin: str
    """The file and the record, for messages."""


def read_passages(source: Location, tally: Tally) -> Iterator[Passage]:
    """Counts in `tally` as it goes. Call `tally.check` once you have read enough."""
    for passage in _read_source(source, tally):
        tally.characters += passage.characters
        yield passage


def _read_source(source: Location, tally: Tally) -> Iterator[Passage]:
    path = user_path(source)
    hub = _HUB_DATASET.fullmatch(str(source))
    with reading(str(source)):
        if path.is_dir():
            yield from _read_folder(path, tally)
        elif hub and not path.parent.exists() and _suffix(path) not in _DATA:
            with reading(f"the hub dataset {source}"):
                records = read_hub_records(hub["name"], hub["config"] or None, hub["split"] or "train")
                yield from _read_records(records, str(source), tally)
        else:
            yield from _read_file(path, tally, is_alone=True)


def _suffix(path: Path) -> str:
    """That of the content: .jsonl for data.jsonl.gz."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSED_SUFFIXES else suffix


def _read_folder(folder: Path, tally: Tally) -> Iterator[Passage]:
    files = _list_files(folder, tally)
    require(files, f"{folder} holds no {', '.join(_DATA)} files")
    if _is_within_limit(files):
        for file in files:
            yield from _read_file(file, tally, is_alone=len(files) == 1)
        return

    # Each file earns a share in proportion to its size. What one leaves or overdraws passes to the next.
    sizes = [file.stat().st_size for file in files]
    characters_per_byte = MAX_CHARACTERS / sum(sizes)
    allowance = 0.0
    for file, size in zip(files, sizes, strict=True):
        allowance += size * characters_per_byte
        if allowance <= 0:
            tally.skip(f"files past the folder's limit of {MAX_CHARACTERS:,} characters")
            continue
        for passage in _read_file(file, tally, is_alone=False):
            if allowance <= 0:
                tally.skip(f"ends of files past the folder's limit of {MAX_CHARACTERS:,} characters")
                break
            allowance -= passage.characters
            yield passage


def _list_files(folder: Path, tally: Tally) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    files = []
    for parent, subfolders, names in folder.walk(on_error=fail):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        for file in (parent / name for name in names if not name.startswith(".")):
            if file.name.lower() in _DESCRIPTIONS:
                tally.skip("files that describe the data, such as README.md")
            elif not file.is_file():
                tally.skip("links to folders, broken links and special files")
            elif _suffix(file) not in _DATA:
                tally.skip("files of other kinds than text and data")
            else:
                files.append(file)
    return sorted(files)


def _is_within_limit(files: list[Path]) -> bool:
    """Found by reading, since a file's size says little of its text if it is compressed or has other fields."""
    characters = 0
    for file in files:
        for passage in _read_file(file, Tally(str(file)), is_alone=False):
            characters += passage.characters
            if characters > MAX_CHARACTERS:
                return False
    return True


def _read_file(path: Path, tally: Tally, is_alone: bool) -> Iterator[Passage]:
    suffix = _suffix(path)
    require(suffix not in _ARCHIVES, f"{path} is an archive; unpack it, and give the folder")
    require(suffix not in _DOCUMENTS, f"{path} is not plain text; save it as UTF-8 text or CSV")
    with reading(str(path)):
        if path.is_file() and not path.stat().st_size:
            tally.skip("empty files")
            return
        tally.files += 1
        if suffix == ".parquet":
            yield from _read_records(read_parquet_records(path), str(path), tally)
        elif suffix in _ARROW:
            yield from _read_records(read_arrow_records(path), str(path), tally)
        elif suffix in _CSV:
            yield from _read_records(read_csv_records(read_chunks(path), path, tally), str(path), tally)
        elif suffix in _JSON:
            yield from _read_records(read_json_records(read_chunks(path), path, tally), str(path), tally)
        else:
            yield from _read_text_file(path, tally, is_alone)


def _read_text_file(path: Path, tally: Tally, is_alone: bool) -> Iterator[Passage]:
    rest = read_chunks(path)
    first_chunks = list(islice(rest, _START_CHUNKS))
    chunks = chain(first_chunks, rest)
    start = "".join(first_chunks)
    if not start.strip() and len(first_chunks) < _START_CHUNKS:
        tally.skip("empty files")
        return
    if looks_like_json(start):
        if has_known_field(start):
            yield from _read_records(read_json_records(chunks, path, tally), str(path), tally)
            return
        tally.skip("the structure of JSON files with no known field, which were read as prose")
    if is_alone and path.stat().st_size > MAX_FILE:
        raise FileTooLongError(path)
    tally.text_files += 1
    for chunk in chunks:
        yield Passage(chunk, len(chunk), str(path))
    if not is_alone and not chunk.endswith("\n"):
        yield Passage("\n\n", 2, str(path))  # or its last word would run into the next file's first


def _read_records(records: Iterable[Any], name: str, tally: Tally) -> Iterator[Passage]:
    characters = 0
    try:
        for number, record in enumerate(records, 1):
            if number > MAX_RECORDS or characters >= MAX_CHARACTERS:
                tally.skip(f"ends of datasets past {MAX_RECORDS:,} records or {MAX_CHARACTERS:,} characters")
                return
            origin = f"{name}, record {number}"
            try:
                passages = _passages_of(record, origin, tally)
            except InputError as problem:
                tally.skip_unreadable(f"{origin}: {problem}")
                continue
            characters += sum(passage.characters for passage in passages)
            yield from passages
    except FileTooLongError:
        tally.skip("ends of files past 1 GiB")


def _passages_of(record: Any, origin: str, tally: Tally) -> list[Passage]:
    if isinstance(record, InputError):
        raise record
    content = read_record(record, tally)
    if content is None:
        tally.skip("empty records")
        return []
    text = as_text([content.turns, content.variables]) if isinstance(content, Chat) else content
    require(not re.search("[\ud800-\udfff]", text), "expected valid Unicode, but it has half of a surrogate pair")
    if isinstance(content, Chat):
        require(len(text) <= MAX_CHAT, f"its chat is over the limit of {MAX_CHAT:,} characters")
        tally.chats += 1
        passages = [Passage(content, len(text), origin)]
    else:
        pieces = (text[start : start + CHUNK] for start in range(0, len(text), CHUNK))
        passages = [Passage(piece, len(piece), origin) for piece in pieces]
    tally.records += 1
    return passages
