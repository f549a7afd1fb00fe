"""Text is read as written, from every container and layout, and whatever is left out is counted."""

import bz2
import csv
import gzip
import json
import lzma
from compression import zstd
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from exporter.data import json_records, passages, streams
from exporter.data.layouts import Chat
from exporter.data.summary import Tally
from runtime_cpu import InputError

TEXTS = [f'Row {number} is "quoted", 007;\tnaïve\n\nand goes on\n' for number in range(5)]
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
FUNCTION = {"name": "weather", "description": "Today's"}
TOOLS = [{"type": "function", "function": FUNCTION}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*turns, **variables):
    return Chat(list(turns), variables)


Q, A, SYSTEM = turn("user", "Q"), turn("assistant", "A"), turn("system", "S")
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
TOOL_TURNS = [Q, turn("assistant", "", tool_calls=[CALL]), turn("tool", "rain", tool_call_id="c1"), A]


def read(source):
    tally = Tally(str(source))
    contents = [passage.content for passage in passages.read_passages(source, tally)]
    tally.check()
    return contents, tally


def write(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return path


def write_jsonl(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


LAYOUTS = {
    "text": ({"id": 1, " Text": TEXTS[0]}, TEXTS[0]),
    "messages": ({"messages": [Q, A]}, chat(Q, A)),
    "capitals": ({"Messages": [{"Role": "User", "Content": "Q"}]}, chat(Q)),
    "tools": ({"messages": TOOL_TURNS, "tools": TOOLS}, chat(*TOOL_TURNS, tools=TOOLS)),
    "variables": ({"messages": [Q], "chat_template_kwargs": {"think": False}}, chat(Q, think=False)),
    "parts": ({"messages": [turn("user", [{"type": "text", "text": x} for x in "QQ"])]}, chat(turn("user", "QQ"))),
    "sharegpt": ({"system": "S", "conversations": SHAREGPT}, chat(SYSTEM, Q, A)),
    "sharegpt_tools": (
        {
            "conversations": [
                {"from": "function_call", "value": json.dumps({"id": "c1", **CALL["function"]})},
                {"from": "observation", "value": "rain"},
            ],
            "tools": json.dumps([FUNCTION]),
        },
        chat(TOOL_TURNS[1], turn("tool", "rain"), tools=TOOLS),
    ),
    "alpaca": ({"instruction": "Q", "input": "I", "output": "A"}, chat(turn("user", "Q\n\nI"), A)),
    "history": ({"instruction": "Q", "output": "A", "system": "S", "history": [["Q", "A"]]}, chat(SYSTEM, Q, A, Q, A)),
    "trl": ({"prompt": [SYSTEM, Q], "completion": [A]}, chat(SYSTEM, Q, A)),
    "preference": ({"prompt": "Q", "chosen": "A", "rejected": "B"}, chat(Q, A)),
    "whole_preference": ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q]}, chat(Q, A)),
    "only_preference": ({"chosen": [Q, A], "rejected": [Q]}, chat(Q, A)),
    "reasoning": (
        {"question": "Q", "reasoning": "R", "answer": "A"},
        chat(Q, turn("assistant", "A", reasoning_content="R")),
    ),
    "object": ({"prompt": "Q", "response": {"é": True}}, chat(Q, turn("assistant", '{"é": true}'))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_container(tmp_path, layout):
    record, wanted = LAYOUTS[layout]
    rows = [record] * 3
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in rows)
    for name in ("a.JSONL", "a.jsonlines", "a.txt"):
        write(tmp_path / name, lines)
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}.items():
        (tmp_path / f"a.jsonl.{suffix}").write_bytes(module.compress(lines.encode()))
    write(tmp_path / "a [1].json", "\ufeff" + json.dumps(rows, indent=1))
    write(tmp_path / "wrapped.json", json.dumps({"version": 1, "data": rows}))
    table = pa.Table.from_pylist(rows)
    parquet.write_table(table, tmp_path / "a.parquet")
    feather.write_feather(table, tmp_path / "a.feather")
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as stream:
        stream.write_table(table)
    for name, separator in {"a.csv": ",", "b.csv": ";", "a.tsv": "\t"}.items():
        with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
            cells = [
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in record.values()
            ]
            csv.writer(file, delimiter=separator).writerows([list(record), *[cells] * 3])
    files = list(tmp_path.iterdir())
    for path in files:
        assert read(path)[0] == [wanted] * 3, path.name
    assert read(tmp_path)[0] == [wanted] * 3 * len(files)


def test_anthropic_parts_become_calls_and_results(tmp_path):
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "rain"}
    asked = turn("user", [{"type": "image", "source": {}}, {"type": "text", "text": "Q"}])
    messages = [asked, turn("assistant", [use]), turn("user", [result]), A]
    contents, tally = read(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}]))
    assert contents == [chat(*TOOL_TURNS)]
    assert tally.skipped == {"parts of messages that are not text": 1}


@pytest.mark.parametrize(
    ("whole", "wanted"),
    [
        (TEXTS, TEXTS),
        ({"text": TEXTS}, TEXTS),
        ({"text": dict(enumerate(TEXTS))}, TEXTS),
        ({"train": [{"text": TEXTS[0]}], "test": [{"text": TEXTS[1]}]}, TEXTS[:2]),
        ({"a": {"text": TEXTS[0]}, "b": {"text": TEXTS[1]}}, TEXTS[:2]),
        ([{"text": ["One.", "Two."]}], ["One.\nTwo.\n\n"]),
        ([Q, A], [chat(Q, A)]),
        ([[Q, A], [Q]], [chat(Q, A), chat(Q)]),
        ({"conversations": [{"messages": [Q, A]}]}, [chat(Q, A)]),
        ({"messages": [Q, A]}, [chat(Q, A)]),
    ],
)
def test_shapes_of_a_json_file(tmp_path, whole, wanted):
    assert read(write(tmp_path / "a.json", json.dumps(whole)))[0] == wanted


@pytest.mark.parametrize("value", ["0", "-0", "1.50", "1e3", "false", "9" * 5000, '{"a": [1.10, null]}'], ids=range(7))
def test_json_values_keep_their_spelling(tmp_path, value):
    path = write(tmp_path / "a.jsonl", f'{{"question": "Q", "answer": {value}}}')
    assert read(path)[0] == [chat(Q, turn("assistant", value))]


JSON = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3))


@given(st.lists(JSON, min_size=2, max_size=5), st.integers(1, 9), st.booleans())
def test_json_may_be_cut_anywhere(values, size, is_array):
    records = [{"value": value} for value in values]
    text = json.dumps(records, indent=1) if is_array else "\n".join(map(json.dumps, records))
    chunks = (text[start : start + size] for start in range(0, len(text), size))
    assert list(json_records.read_json_records(chunks, Path("a.json"), Tally("a.json"))) == records


@pytest.mark.parametrize("before", ["", "sep=;\r\n", "Our questions, 2024\n\n", "Title;;\n;;\n"])
def test_csv_cells_stay_as_written(tmp_path, before):
    answers = ["007", "1.50", "true", "NA", " Paris", "x" * 200_000]
    rows = "".join(f"Q;{answer}\n;\n\n" for answer in answers)
    contents, tally = read(write(tmp_path / "a.csv", before + "Question;Answer\n" + rows))
    assert contents == [chat(Q, turn("assistant", answer)) for answer in answers]
    assert tally.skipped.total() == before.startswith(("Our", "Title"))


def test_one_column_keeps_its_commas_and_quotes(tmp_path):
    path = write(tmp_path / "a.csv", 'text\none, two\n"three, four"\n"Yes," she said\nlast')
    assert read(path)[0] == [text + "\n\n" for text in ("one, two", "three, four", '"Yes," she said', "last")]


def test_what_is_left_out_is_counted_and_warned_of(tmp_path, capsys):
    odd = [{"text": ""}, {"words": "lost"}, {"messages": [turn("user", None)]}, {"text": "\ud83d"}]
    write_jsonl(tmp_path / "a.jsonl", [{"text": text, "id\x1b": 1} for text in TEXTS] + odd)
    write(tmp_path / "README.md", "About the data")
    write(tmp_path / "photo.png", "?")
    contents, tally = read(tmp_path)
    summary = tally.report(tokens=9)
    assert contents == TEXTS
    assert (summary["records"], summary["unused_fields"]) == (5, ["id "])
    assert sorted(summary["skipped"].values()) == [1, 1, 1, 3]
    assert "record 7: expected `text`" in summary["description"]
    assert capsys.readouterr().err.count("warning: ") == 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"title,words\na,b\n", "it has title, words"),
        ("a.csv", b'id,text\n1,fine\n2,"open\n3,lost\n', "line 3: a quoted cell is not closed"),
        ("a.csv", b"id,text\n1,one, two\n", "record 1: expected 2 cells"),
        ("a.csv", b"question,answer\nEnd of report\n", "expected 2 cells, but it has 1"),
        ("a.csv", b"text\n", "is empty"),
        ("a.jsonl", b'{"messages": [{"role": "usr", "content": "hi"}]}', "record 1: the role 'usr'"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": null}]}', "null or missing"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b\n{"text": "c"}', "line 2: .* not valid JSON"),
        ("a.json", b'[{"text": "a"}', "closing bracket"),
        ("a.txt", b"fine\ncaf\xe9", r"not UTF-8 text \(see line 2"),
        ("a.txt.gz", gzip.compress(b"words " * 99)[:-9], "cannot read .* ended before"),
        ("a.zip", b"PK", "unpack it"),
    ],
    ids=range(12),
)
def test_refusals_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_prose_that_opens_with_json_is_prose(tmp_path):
    text = '{"text": "an example"}\nThat is how a record looks.\n'
    assert read(write(tmp_path / "a.txt", text))[0] == [text]


def test_a_folder_is_read_whole_or_in_proportion(tmp_path, monkeypatch):
    write(tmp_path / "book.txt", "b" * 300_000)
    for number in range(100):
        write(tmp_path / f"note{number}.txt", "n" * 999 + "\n")
    text = "".join(read(tmp_path)[0])
    assert (text.count("b"), text.count("n")) == (300_000, 99_900)
    monkeypatch.setattr(passages, "MAX_CHARACTERS", 200_000)
    contents, tally = read(tmp_path)
    text = "".join(contents)
    assert (text.count("b"), text.count("n")) == pytest.approx((150_000, 50_000), abs=streams.CHUNK)
    assert len(tally.skipped) == 2


def test_limits_hold_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_FILE", 500_000)
    monkeypatch.setattr(json_records, "MAX_RECORD", 50_000)
    for name, message in {"a.txt.gz": "give a sample", "a.json.gz": "save it as JSON Lines"}.items():
        (tmp_path / name).write_bytes(gzip.compress(b'"' + b"x" * 10**6))
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)


def test_a_hub_dataset_is_streamed(monkeypatch):
    def load(path, **options):
        assert (path, options) == ("some/data", {"name": "en", "split": "validation", "streaming": True})
        while True:
            yield {"text": "x" * 10**6}

    monkeypatch.setattr(datasets, "load_dataset", load)
    _, tally = read("some/data:en:validation")
    assert tally.records == 34
    assert tally.skipped.total() == 1
