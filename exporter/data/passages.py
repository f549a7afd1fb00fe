"""Read calibration text as users have it: plain text, tables and chats, in a file, a folder or a hub dataset."""

import glob
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from exporter.job.options import Location
from exporter.job.reading import read_text, reading
from runtime_cpu.errors import InputError, require

Passage = str | list[dict[str, Any]]
"""Plain text, or the turns of a chat."""

PIECE = 8192
_MOST_CHARACTERS, _MOST_RECORDS = 1 << 25, 200_000  # of a dataset, read from its start
_BUILDERS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_BUILDERS |= {".parquet": "parquet", ".arrow": "arrow"}
_TEXT_COLUMNS = ("text", "content", "document", "article", "body", "sentence")
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_EXCHANGES = [("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response")]
_EXCHANGES += [("question", "answer")]
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "observation")}
_ONE_COLUMN = "\x1f"  # no text has this separator, so a header with none keeps each line whole
_NOT_DATA = ("readme.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def read_passages(source: Location) -> list[Passage]:
    path = Path(source).expanduser()
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if _is_data(file.relative_to(path)) and file.is_file()]
        files = [file for file in files if file.stat().st_size]
        require(files, f"{path} holds no .txt, .md, {', '.join(_BUILDERS)} files")
        share = max(_MOST_CHARACTERS // len(files), PIECE)
        spread = files[:: -(-len(files) * share // _MOST_CHARACTERS)]
        return [passage for file in spread for passage in _first(_of_file(file), share)]
    hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*)(?::(\w+))?)?", str(source))
    if hub and not path.exists() and not path.parent.exists() and path.suffix.lower() not in (".txt", *_BUILDERS):
        records = _load(f"the hub dataset {source}", hub[1], name=hub[2] or None, split=hub[3] or "train")
        return list(_first(records, _MOST_CHARACTERS))
    return list(_first(_of_file(path), _MOST_CHARACTERS) if path.suffix.lower() in _BUILDERS else _of_file(path))


def _is_data(path: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return not hidden and path.suffix.lower() in (".txt", ".md", *_BUILDERS) and path.name.lower() not in _NOT_DATA


def _first(passages: Iterable[Passage], characters: int) -> Iterator[Passage]:
    for passage in passages:
        yield passage
        if (characters := characters - len(str(passage))) <= 0:
            return


def _of_file(path: Path) -> Iterable[Passage]:
    builder, options = _BUILDERS.get(path.suffix.lower()), {}
    if builder is None:
        text = read_text(path)
        return (text[at : at + PIECE] for at in range(0, len(text), PIECE))
    with reading(str(path)):
        require(path.stat().st_size, f"{path} is empty")
    if builder in ("csv", "json"):
        start = read_text(path, 1 << 16).lstrip()
        options["encoding"] = "utf-8-sig"
    if builder == "csv":
        separator = max(_ONE_COLUMN + ",\t;", key=start.partition("\n")[0].count)
        options |= {"sep": separator, "keep_default_na": False, "skipinitialspace": True, "index_col": False}  # type: ignore[dict-item]
    return _load(str(path), builder, data_files=glob.escape(str(path.absolute())), split="train", **options)


def _load(what: str, path: str, **options: Any) -> Iterator[Passage]:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    with reading(what):
        for number, record in enumerate(
            islice(datasets.load_dataset(path, streaming=True, **options), _MOST_RECORDS), 1
        ):
            try:
                if passage := _passage({key.strip().lower(): value for key, value in record.items()}):
                    yield passage
            except InputError as error:
                raise InputError(f"{what}, record {number}: {error}") from error
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise InputError(
                    f"{what}, record {number}: expected `text`, `messages` with a role and content each, ShareGPT's "
                    f"`conversations`, or Alpaca's `instruction` and `output`, but it has {', '.join(record)}"
                ) from error


def _passage(record: dict[str, Any]) -> Passage:
    filled = {key: value for key, value in record.items() if value not in (None, "")}
    for key in _CHAT_COLUMNS:
        if key in filled:
            return [_turn(turn) for turn in (json.loads(filled[key]) if isinstance(filled[key], str) else filled[key])]
    for asked, answered in _EXCHANGES:
        if asked in filled and answered in filled:
            question = "\n\n".join(str(filled[key]) for key in (asked, "input", "context") if key in filled)
            turns = ("system", filled.get("system")), ("user", question), ("assistant", str(filled[answered]))
            return [{"role": role, "content": content} for role, content in turns if content]
    if not (keys := [key for key in _TEXT_COLUMNS if key in record]):
        if not filled or any(asked in record and answered in record for asked, answered in _EXCHANGES):
            return ""
        raise LookupError
    text = next((str(filled[key]) for key in keys if key in filled), "")
    return text if not text or text.endswith("\n") else text + "\n\n"


def _turn(turn: dict[str, Any]) -> dict[str, Any]:
    role, content = (
        turn.get("role") or turn["from"],
        turn.get("value") if turn.get("content") is None else turn["content"],
    )
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content)
    calls = {"tool_calls": turn["tool_calls"]} if turn.get("tool_calls") else {}
    if not isinstance(content, str) and not calls:
        raise TypeError
    require(role.strip().lower() in _ROLES, f"the role {role!r} is none of {', '.join(_ROLES)}")
    return {"role": _ROLES[role.strip().lower()], "content": content or "", **calls}
