"""Self-written text: batched decoding against transformers, and the documents against a scripted model."""

import random
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from exporter.data.self_written import generation, write_windows
from exporter.data.self_written.documents import Author
from exporter.data.self_written.generation import Batch, Model, Request
from exporter.data.self_written.languages import LANGUAGES, known_languages
from exporter.data.self_written.repetition import DuplicateFilter, ends_in_loop
from exporter.data.self_written.subjects import parse_name
from exporter.data.self_written.windows import pack
from exporter.job import cluster, memory
from exporter.job.devices import seeded
from exporter.models.source import open_source
from tests import tiny
from tests.families import VARIANTS


@pytest.fixture(scope="module")
def bundle():
    made = tiny.random_bundle("int8")
    return replace(made, decoder=replace(made.decoder, config=replace(made.decoder.config, max_positions=128)))


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 9}), VARIANTS["opt"]])
def test_rows_that_start_at_different_times_continue_as_transformers_does(tmp_path, monkeypatch, kind, settings):
    monkeypatch.setattr(generation, "fast_dtype", lambda: torch.float32)
    folder = tiny.save_model(tmp_path, kind, **settings)
    source = open_source(folder)
    prefix = tiny.token_ids(11)
    batch = Batch(Model(source.read(), 100), source.vocabulary, seeded(0), prefix)
    chooser = random.Random(0)
    prompts = {}

    def submit(row):
        """It starts with the prefix or as the row's last prompt did, so part of the cache is kept and part is stale."""
        shared = chooser.choice([prefix, prompts.get(row, [])[: chooser.randrange(20)]])
        prompts[row] = shared + tiny.token_ids(chooser.randint(1, 50), chooser.randrange(1000))
        batch.submit(row, Request(prompts[row], 4, temperature=1e-5))

    for row in range(19):
        submit(row)
    finished = []
    for _ in range(90):
        for row in batch.step():
            finished.append((prompts[row], batch.reply(row)))
            submit(row)

    assert len(finished) > 2 * len(prompts)
    for prompt, reply in finished[-10:]:
        logits = tiny.transformers_logits(folder, prompt + reply)[len(prompt) - 1 : -1]
        logits[:, : len(tiny.SPECIAL)] = -torch.inf
        assert logits.argmax(1).tolist() == reply


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_a_seed_decides_the_windows(bundle, template):
    vocabulary = replace(bundle.vocabulary, chat_template=template)
    first, again, other = (write_windows(bundle.decoder, vocabulary, 6, seed) for seed in (1, 1, 2))
    assert first.shape == (6, 128)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_each_process_writes_its_own_windows(bundle, monkeypatch):
    monkeypatch.setattr(generation, "fast_dtype", lambda: torch.bfloat16)
    monkeypatch.setattr(cluster, "world", lambda: 2)
    monkeypatch.setattr(cluster, "total", lambda values: values)
    parts = []
    for rank in range(2):
        monkeypatch.setattr(cluster, "rank", lambda rank=rank: rank)
        parts.append(write_windows(bundle.decoder, bundle.vocabulary, 3, 0))
    assert [part.any(1).tolist() for part in parts] == [[True, False, True], [False, True, False]]
    assert not torch.equal(parts[0][0], parts[1][1])


def test_a_small_budget_of_memory_means_fewer_rows(bundle, tmp_path, monkeypatch):
    rows = set()
    decode = Model.decode
    monkeypatch.setattr(Model, "decode", lambda model, ids, *rest: rows.add(len(ids)) or decode(model, ids, *rest))
    with memory.limited_to(4 * 3 * Model(bundle.decoder, 128).cache_bytes_per_row(), tmp_path):
        assert write_windows(bundle.decoder, bundle.vocabulary, 2, 0).shape == (2, 128)
    assert rows == {3}


def test_a_model_that_can_only_repeat_one_token_finishes(bundle, monkeypatch):
    monkeypatch.setattr(generation, "draw", lambda probabilities, _: torch.full([len(probabilities)], 100))
    assert write_windows(bundle.decoder, bundle.vocabulary, 8, 0).shape == (8, 128)


def written(vocabulary, kind, reply):
    """One document, with `reply` from the text of each prompt in place of a model."""
    kinds = Author(vocabulary, [], 512, random.Random(0)).kinds()
    script = next(each for each in kinds if each.name == kind).write()
    try:
        request = next(script)
        while True:
            text = reply(vocabulary.decode(request.prompt))
            request = script.send(vocabulary.encode(text, add_special_tokens=False))
    except StopIteration as end:
        return vocabulary.decode(end.value)


def test_an_article_is_about_a_subject_that_the_model_listed(bundle):
    text = written(bundle.vocabulary, "article", lambda prompt: " Zembla.\n" if prompt.endswith("-") else " etc")
    assert "Zembla" in text
    assert "list" not in text


def test_trivia_holds_the_models_questions_and_the_first_sentence_of_its_answers(bundle):
    numbers = iter(range(100))

    def reply(prompt):
        if not prompt.endswith("<|assistant|>"):
            return f" riddle {next(numbers)}? Hint"
        number = int(re.findall(r"riddle (\d+)", prompt)[-1])
        return "I'm sorry, but no. " if number % 2 else f"It is {number} indeed. Also"

    text = written(bundle.vocabulary, "trivia", reply)
    exchanges = re.findall(r"riddle (\d+)\?<\|end\|><\|assistant\|>It is (\d+) indeed\.<\|end\|>", text)
    assert len(exchanges) == text.count("<|user|>") > 1
    assert all(asked == answered for asked, answered in exchanges)


def test_a_drill_asks_one_question_about_each_member_of_a_list(bundle):
    def reply(prompt):
        if prompt.endswith("-"):
            return " Onhava\n" if "Zembla" in prompt else " Zembla\n"
        subject = re.search("Zembla|Onhava", prompt)[0]
        return f"Ask {subject}. " if prompt.endswith("<|assistant|>") else f" rules {subject}?"

    exchanges = re.findall(
        r"rules (\w+)\?<\|end\|><\|assistant\|>Ask (\w+)", written(bundle.vocabulary, "drill", reply)
    )
    assert set(exchanges) == {("Zembla", "Zembla"), ("Onhava", "Onhava")}


def test_only_languages_that_surprise_the_model_little_are_known(bundle, monkeypatch):
    surprisals = [60, 200, 80] + [200] * (len(LANGUAGES) - 2)
    monkeypatch.setattr(Model, "surprisals", lambda *_: surprisals)
    assert known_languages(Model(bundle.decoder, 128), bundle.vocabulary) == [LANGUAGES[1]]


@pytest.mark.parametrize(
    ("item", "name"),
    [
        (" Zembla.", "Zembla"),
        (" New Wye (", "New Wye"),
        (' "Pale Fire"', "Pale Fire"),
        (" **C++**", "C++"),
        (" J. Shade -", "J. Shade"),
        (" Onh", None),
        (" This is a whole sentence and no name\n", None),
    ],
)
def test_a_name_is_read_from_an_item_of_a_list(item, name):
    assert parse_name(item) == name


def test_loops_are_told_from_text():
    start = tiny.token_ids(60)
    assert not ends_in_loop(start)
    assert ends_in_loop(start + [1, 2, 3, 4, 5, 6, 7] * 8)


def test_near_duplicates_are_refused():
    duplicates = DuplicateFilter(1000)
    document = tiny.token_ids(200)
    assert duplicates.admit(document)
    assert not duplicates.admit([*document[:100], 7, *document[100:]])
    assert duplicates.admit(document[:30] + tiny.token_ids(170, seed=1))


@given(st.lists(st.integers(1, 40), min_size=1), st.integers(1, 16))
def test_packing_fills_every_window_and_uses_no_token_twice(sizes, length):
    documents = [[(index, place) for place in range(size)] for index, size in enumerate(sizes)]
    count = sum(sizes) // length
    windows = list(pack(documents, count, length))
    assert [len(window) for window in windows] == [length] * count
    assert all(uses == 1 for uses in Counter(token for window in windows for token in window).values())
