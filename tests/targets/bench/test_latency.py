"""`verified` covers what was timed."""

from dataclasses import replace

import pytest

import runtime_cpu
from runtime_cpu import InputError
from runtime_cpu.loading import open_bundle
from targets.bench.latency import measure_latency
from targets.bench.reference import KERNEL_TOLERANCE
from targets.bench.workload import Workload
from tests import tiny

FAULTS = {
    "deep decoding": (lambda count, position: count == 1 and position >= 64, Workload(8, 8, 128, 1)),
    "a deep prefill": (lambda count, position: count > 1 and position >= 64, Workload(8, 8, 128, 1)),
    "a long prompt": (lambda count, _position: count > 64, Workload(100, 150, 0, 1)),
    "one position": (lambda count, position: count == 1 and position == 77, Workload(8, 200, 0, 1)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_by_the_workload_that_meets_it(monkeypatch, fault):
    is_wrong, workload = FAULTS[fault]
    model = open_bundle(tiny.random_bundle(), 1, 256)
    assert measure_latency(model, workload)["logit_error"] == 0
    feed = model.engine.feed

    def faulty_feed(ids, position, keep):
        logits = feed(ids, position, keep)
        return -logits if is_wrong(len(ids), position) else logits

    monkeypatch.setattr(model.engine, "feed", faulty_feed)
    assert measure_latency(model, Workload(8, 8, 0, 1))["verified"]
    assert not measure_latency(model, workload)["verified"]


@pytest.mark.parametrize("depth", [0, 15, 21, 40])
def test_crossing_longropes_threshold_is_no_fault(depth):
    bundle = tiny.random_bundle()
    slower = tuple(frequency / 4 for frequency in tiny.FLAT_CONFIG.frequencies)
    config = replace(tiny.FLAT_CONFIG, long_threshold=21, long_frequencies=slower).with_blocks(2)
    model = open_bundle(replace(bundle, decoder=replace(bundle.decoder, config=config)), 1, 80)
    assert measure_latency(model, Workload(30, 12, depth, 1), KERNEL_TOLERANCE, long_threshold=21)["verified"]


def test_a_sound_onnx_graph_is_verified_at_depth(onnx_path):
    assert measure_latency(runtime_cpu.load(onnx_path, threads=1), Workload(64, 32, 60, 1))["verified"]


@pytest.mark.parametrize("option", ["prompt", "generate", "depth", "repeats"])
@pytest.mark.parametrize("value", [-1, 10**8, 10**20])
def test_absurd_workloads_are_refused(option, value):
    with pytest.raises(InputError, match=f"--{option} must be"):
        Workload(**{option: value})


def test_figures_are_medians_without_the_filling_and_the_warm_up():
    workload = Workload(prompt=10, generate=2, depth=5, repeats=3)
    seconds = [99, 99, 1, 2, 9, 99, 99, 1, 1, 1, 3, 8, 8]
    assert len(workload.feeds()) == len(seconds)
    latency = workload.latency(seconds)
    assert (latency["prefill_tokens_per_second"], latency["decode_tokens_per_second"]) == (5, 0.5)
