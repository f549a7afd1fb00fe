"""Each published method's defining property, and the evidence that users get."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import runtime_cpu
from exporter.allocate.by_ratio import plan_by_ratio
from exporter.allocate.shape import ModelShape
from exporter.allocate.unmeasured import proportional_losses
from exporter.compress.layer_fitting import factor
from exporter.compress.methods import METHODS, BlockImportance, definite, measure_importance
from exporter.evaluate.tasks import run_tasks
from exporter.job.options import Options
from exporter.job.workspace import Workspace
from exporter.models.source import open_source
from runtime_cpu.io.gguf_file import read_gguf
from runtime_cpu.ir.flat_config import FlatConfig
from targets.bench.latency import logit_error
from tests import tiny
from tests.programs import figures


def residual(method, weight, x, rows=None):
    outputs = torch.eye(len(weight)) if rows is None else rows.diag()
    up, down = factor(weight, definite(METHODS[method].column_weighting(x)), outputs.double(), 16)
    return weight - (up @ down).float()


@pytest.fixture
def layer():
    torch.manual_seed(0)
    mixing = (torch.eye(100) + 0.1 * torch.randn(100, 100)) * torch.logspace(1, -1, 100)
    return torch.randn(48, 100), torch.randn(900, 100) @ mixing


def test_each_weighting_wins_in_its_own_norm(layer):
    weight, x = layer
    rows = torch.logspace(0, 3, 48)
    errors = {name: residual(name, weight, x, rows if METHODS[name].fisher_rows else None) for name in METHODS}
    protected = torch.ones(100).index_fill(0, (x.T @ x).norm(dim=0).topk(3).indices, 30)
    for winner, norm in {
        "svd": lambda error: error,
        "svd-llm": lambda error: error @ x.T,
        "asvd": lambda error: error * x.abs().mean(0).sqrt(),
        "fwsvd": lambda error: error * rows.sqrt()[:, None],
        "dipsvd": lambda error: error * protected @ x.T,
    }.items():
        assert min(errors, key=lambda name: norm(errors[name]).norm()) == winner
    assert torch.isclose(errors["svd"].square().sum(), torch.linalg.svdvals(weight)[16:].square().sum(), rtol=1e-4)


def test_dipsvd_gives_a_more_sensitive_block_more_rank_within_the_budget():
    config = FlatConfig(576, 1536, 9, 3, 64, 1024, 128, 1e-5, 0.125, (1.0,) * 32).with_blocks(4)
    scores = [BlockImportance({}, sensitivity, 300).score for sensitivity in (1, 4, 2, 0.5)]
    shapes = config.blocks[0].shapes()
    budget = Options(method="dipsvd", ratio=0.4, kv_ratio=0, bits=2, codebook="e8p").budget()
    layout = plan_by_ratio(ModelShape(config, True), budget, proportional_losses(config, scores, 0.6))
    kept = [sum(form.parameters(*shapes[name]) for name, form in forms.items()) for forms in layout.blocks]
    assert kept[1] > kept[2] > kept[0] > kept[3]
    assert sum(kept) == pytest.approx(0.6 * 4 * sum(rows * columns for rows, columns in shapes.values()), rel=0.01)
    assert [part.format.name for part in layout.blocks[0]["up"].segments()] == ["int4", "e8p"]


def test_importance_follows_what_a_layer_can_change(checkpoint, tmp_path):
    original = open_source(checkpoint).read()
    blocks = list(original.blocks)
    blocks[1].transforms["gated"].gain[:80] = 0
    windows = torch.tensor([tiny.token_ids(64, seed) for seed in range(4)])
    importance = measure_importance(replace(original, blocks=blocks), windows, Workspace(tmp_path), 0)
    rows = importance(1).row_fisher["up"]
    assert rows[:80].max() == 0 < rows[80:].min()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_exports_to_both_targets(export, method):
    gguf, onnx = export(method=method, bits=3, ratio=0.1, target=["gguf", "onnx"], max_kl=np.inf)["outputs"]
    ids, decoder = tiny.token_ids(50), read_gguf(Path(gguf["path"])).decoder
    for output in gguf, onnx:
        assert logit_error(runtime_cpu.load(output["path"]).logits(ids), tiny.pytorch_logits(decoder, ids)) < 0.08
    assert ("int5" in gguf["formats"]) == (method == "dipsvd")
    assert gguf["parameters_removed"] >= 0.1


def test_the_search_keeps_the_budget_and_is_no_worse_than_the_scores(export):
    plain, searched = (export(method="dipsvd", bits=16, ratio=0.3, search_trials=count) for count in (0, 12))
    assert searched["parameters_removed"] == pytest.approx(plain["parameters_removed"], abs=0.03)
    assert searched["kl_divergence"] < 1.2 * plain["kl_divergence"]


def test_either_order_of_recovery_helps(export, brief_training):
    options = {"method": "svd-llm", "bits": 16, "ratio": 0.4}
    first, second = (
        export(**options, effort="standard", recovery_order=order)["kl_divergence"] for order in ("uv", "vu")
    )
    assert first != second
    assert max(first, second) < export(**options)["kl_divergence"]


def test_the_report_is_one_page_in_which_text_stays_text(export, checkpoint, tmp_path, monkeypatch):
    hostile = "<img src=x onerror=alert(1)>"
    (tmp_path / hostile).symlink_to(checkpoint)
    monkeypatch.setattr("exporter.evaluate.report.greedy_reply", lambda *_: "</td><script>alert(2)</script>")
    monkeypatch.setattr("exporter.models.checkpoint.Path.resolve", lambda path: path.absolute())
    summary = export(tmp_path / hostile, bits=2, report=tmp_path / "report.html")
    tags, words, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.extend([tag, *dict(attributes)]),
        words.append,
    )
    parser.feed((tmp_path / "report.html").read_text())
    assert not {"script", "img", "link", "src", "href"} & set(tags)
    assert tags.count("polyline") == 2 * 7
    for expected in (hostile, "<script>alert(2)", f"{summary['kl_divergence']:.3f}", summary["layers"][1]["down"]):
        assert expected in "".join(words)
    with pytest.raises(runtime_cpu.InputError, match="choose another --report"):
        export(bits=2, report=tmp_path / "report.html")


def test_eval_compares_with_the_original(checkpoint, gguf_path, text_file):
    options = ["--text", text_file, "--context", "64", "--windows", "1", "--reference"]
    found, model = figures("svdllm", "eval", gguf_path, *options, checkpoint), runtime_cpu.load(gguf_path)
    ids = model.encode(text_file.read_text())[:63]
    ours, theirs = (
        torch.tensor(x[32:]).log_softmax(1) for x in (model.logits(ids), tiny.transformers_logits(checkpoint, ids))
    )
    assert found["kl_divergence"] == pytest.approx((theirs.exp() * (theirs - ours)).sum(1).mean().item(), rel=0.02)
    assert found["top1_agreement"] == pytest.approx(
        (ours.argmax(1) == theirs.argmax(1)).float().mean().item(), abs=0.04
    )
    assert figures("svdllm", "eval", gguf_path, *options, gguf_path)["kl_divergence"] == 0


def test_tasks_score_as_lm_evals_own_back_end_does(export, checkpoint, tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    rows = [
        {"text": tiny.text(3, seed).rpartition(" ")[0], "end": " " + tiny.text(1, seed).split()[-1]}
        for seed in range(12)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.json")}}}
    shared |= {"test_split": "test", "doc_to_text": "{{text}}", "doc_to_target": "{{end}}", "target_delimiter": ""}
    kinds = {"loglikelihood": "perplexity", "loglikelihood_rolling": "bits_per_byte", "generate_until": "exact_match"}
    for kind, metric in kinds.items():
        task = shared | {"task": kind, "output_type": kind, "metric_list": [{"metric": metric}]}
        task |= (
            {"generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False}} if "until" in kind else {}
        )
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task))
    paths = [str(tmp_path / f"{kind}.yaml") for kind in kinds]
    ours = run_tasks(runtime_cpu.load(export(bits=16, ratio=0)["path"]), paths, None)
    reference = HFLM(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), tokenizer=str(checkpoint))
    theirs = lm_eval.simple_evaluate(reference, tasks=paths, task_manager=TaskManager(include_defaults=False))[
        "results"
    ]
    for kind, metric in kinds.items():
        assert ours[kind][metric] == pytest.approx(theirs[kind][f"{metric},none"], rel=0.01), kind
