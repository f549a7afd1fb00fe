"""The Python interface to a loaded model."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime_cpu import InputError
from runtime_cpu.loading import open_bundle
from runtime_cpu.native import cores
from runtime_cpu.sampling import Sampler
from targets.bench.latency import Workload, likely_text, measure_latency
from tests import tiny


@pytest.fixture(scope="module")
def model():
    return open_bundle(tiny.random_bundle(), context=100)


def sample(model, prompt, count=30):
    return model.generate(prompt, count, temperature=1, seed=0, stop_ids=[])


def test_greedy_generation_follows_the_logits(model):
    prompt = tiny.token_ids(9)
    new = list(model.generate(prompt, 20, temperature=0, stop_ids=[]))
    logits = model.logits(np.array(prompt + new))
    assert (logits.dtype, logits.shape) == (np.float32, (29, 345))
    assert logits[8:-1].argmax(1).tolist() == new


def test_every_stop_id_ends_generation(model):
    new, bundle = list(sample(model, [7])), tiny.random_bundle()
    for stops in ((new[4], 344), (344, new[4])):
        stopping = open_bundle(replace(bundle, vocabulary=replace(bundle.vocabulary, stop_ids=stops)))
        assert list(stopping.generate([7], 30, temperature=1, seed=0)) == new[: new.index(new[4])]


def test_generation_ends_with_the_context(model):
    assert len(list(sample(model, [7] * 95))) == 6


def test_interleaved_generations_do_not_disturb_each_other(model):
    prompts = [[7, 8, 9], [7, 8, 10, 11], [7]]
    alone = [list(sample(model, prompt)) for prompt in prompts]
    assert [list(each) for each in zip(*zip(*(sample(model, p) for p in prompts), strict=True), strict=True)] == alone
    other = open_bundle(tiny.random_bundle())
    with ThreadPoolExecutor(6) as pool:
        assert (
            list(pool.map(lambda job: list(sample(*job)), [(m, p) for m in (model, other) for p in prompts]))
            == alone * 2
        )


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([345], "345 is out of range"),
        ([-1], "out of range"),
        ([], "empty"),
        ([1] * 101, "holds 100"),
        ([0.5], "integers"),
    ],
)
def test_bad_prompts(model, ids, message):
    for call in (model.logits, model.generate):
        with pytest.raises(InputError, match=message):
            call(ids)


def test_streamed_text_is_whole_characters(model):
    assert "".join(model.vocabulary.stream(model.encode("é猫 🙂 ☃"))) == "é猫 🙂 ☃"


def test_a_template_cannot_leave_its_sandbox(model):
    escaping = replace(model.vocabulary, chat_template="{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(InputError, match="unsafe"):
        escaping.render([])


def test_idle_threads_sleep_and_end_with_their_model():
    before, loaded = threading.active_count(), open_bundle(tiny.random_bundle(), threads=2)
    loaded.logits([1, 2])
    time.sleep(0.3)
    used = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - used < 0.1
    del loaded
    gc.collect()
    assert threading.active_count() <= before


def test_threads_follow_fast_cores_and_the_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_SYSTEM", tmp_path)
    monkeypatch.setattr(cores, "_allowed", lambda: set(range(8)))
    for cpu in range(8):
        (folder := tmp_path / f"devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(str(cpu))
        (folder.parent / "cpu_capacity").write_text("1024" if cpu > 4 else "400")
    assert [cores.thread_count(asked) for asked in (None, 6, 99)] == [3, 6, 8]
    (tmp_path / "fs/cgroup").mkdir(parents=True)
    (tmp_path / "fs/cgroup/cpu.max").write_text("150000 100000")
    assert cores.thread_count(None) == 2


@given(size=st.integers(1, 9000), top_k=st.integers(1, 60), seed=st.integers(0, 99))
def test_sampling_stays_within_the_top_k(size, top_k, seed):
    logits, sampler = np.random.default_rng(seed).standard_normal(size, np.float32), Sampler(50, top_k, 1, 0, seed)
    assert {sampler(logits) for _ in range(15 * top_k)} == set(np.argsort(-logits)[:top_k].tolist())


def test_sampling_follows_temperature_and_top_p():
    logits, sampler = 2 * np.log(np.float32([0.05, 0.5, 0.15, 0.3])), Sampler(2, 0, 0.9, 0, 0)
    shares = np.bincount([sampler(logits) for _ in range(8000)], minlength=4) / 8000
    assert np.allclose(shares, np.array([0, 0.5, 0.15, 0.3]) / 0.95, atol=0.02)


def test_bench_verifies_on_likely_text_and_catches_a_wrong_cache(monkeypatch):
    model = open_bundle(tiny.random_bundle(), 1, 32)
    ids, logits = likely_text(model.engine, 16)
    assert len(set(ids)) == 16
    assert np.array_equal(logits, model.logits(ids))
    assert all(set(np.flatnonzero(row > row[ids[at]])) <= set(ids[:at]) for at, row in enumerate(logits[:-1], 1))
    assert measure_latency(model, Workload(16, 4, repeats=1))["verified"]
    feed = model.engine.feed
    monkeypatch.setattr(model.engine, "feed", lambda ids, _position, keep: feed(ids, 0, keep))
    assert not measure_latency(model, Workload(16, 4, repeats=1))["verified"]
