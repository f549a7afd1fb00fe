"""Write each target aside and score it. Only a model that passes its gate takes the name that was asked for."""

import os
from pathlib import Path
from typing import Any

from exporter import GateError
from exporter.evaluate.report import render_report
from exporter.evaluate.verification import Scorer, failure
from exporter.job.options import Options
from exporter.job.outputs import set_aside
from exporter.job.workspace import Workspace
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.files import put_in_place, scratch_beside
from targets.registry import get_target


def deliver(
    bundles: dict[str, Bundle],
    paths: dict[str, Path],
    judge: Scorer,
    options: Options,
    work: Workspace,
    advice: str | None,
) -> dict[str, Any]:
    (scratch := work / "drafts").discard()  # those of an export that was killed
    scratch.folder.mkdir()
    drafts, results = {name: scratch.folder / name for name in paths}, []
    for name, draft in drafts.items():
        get_target(name).write(bundles[name], draft)
        differences = get_target(name).text_differences(bundles[name], draft)
        figures = judge.figures(draft, bundles[name], get_target(name))
        results.append({"target": name, **figures, "text_differences": differences})
    problem = next(filter(None, (failure(result, options) for result in results)), None)
    for result, (name, path) in zip(results, paths.items(), strict=True):
        if problem or (os.path.lexists(path) and not options.overwrite):  # it may have appeared meanwhile
            path = set_aside(path, "rejected" if problem else "new")
        put_in_place(drafts[name], path)
        result["path"] = str(path)
    summary = summarize(results, advice=advice, passed=problem is None)
    if options.report:
        page = render_report(summary, bundles, judge.original, problem, scratch.folder)
        summary["report"] = str(_keep_report(page, Path(options.report).expanduser(), options.overwrite))
    if problem:
        raise GateError(f"{problem}. The result is kept as {summary['path']}", summary)
    return summary


def _keep_report(page: str, path: Path, overwrite: bool) -> Path:
    with scratch_beside(path) as draft:
        draft.write_text(page, encoding="utf-8")
        put_in_place(draft, path := set_aside(path, "new") if os.path.lexists(path) and not overwrite else path)
    return path


def summarize(results: list[dict[str, Any]], **shared: Any) -> dict[str, Any]:
    """The first target's figures stand at the top level, and every target's under `outputs`."""
    return {**results[0], **shared, "outputs": results}
