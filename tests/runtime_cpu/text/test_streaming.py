"""Streamed text is what Python's own UTF-8 decoder makes of the tokens' bytes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime_cpu.text.kinds import KINDS, vocabulary


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@given(st.lists(st.sampled_from(["é猫🙂\ufffd".encode(), b"\xff", b"\xf0\x9f", b"\x80", b" a"])).map(b"".join))
def test_any_bytes_stream_to_the_end(kind, data):
    ours = vocabulary(kind=kind)
    ids = [ours.pieces.index(bytes([byte])) for byte in data]
    assert "".join(ours.stream(ids, after=ours.encode("the 猫犬\ufffd"))) == data.decode(errors="replace")


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_start_of_a_text_drops_its_space(kind):
    ours = vocabulary(kind=kind)
    ids = ours.encode("fox fox")
    assert "".join(ours.stream([*ids, 10**6])) == "fox fox"
    assert "".join(ours.stream(ids[-1:], after=ids[:-1])) == " fox"
