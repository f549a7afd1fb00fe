"""Write each target as a draft and score it. Only a model that passes its gate takes the name that was asked for."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from exporter import GateError
from exporter.evaluate.report import render_report
from exporter.evaluate.verification import Figures, Scorer, failure
from exporter.job.options import Options
from exporter.job.outputs import is_report, may_write, report_bytes, set_aside
from exporter.job.workspace import Workspace
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.files import put_together, scratch_beside, user_path
from targets.registry import get_target


def deliver(
    bundles: dict[str, Bundle],
    paths: dict[str, Path],
    scorer: Scorer,
    options: Options,
    work: Workspace,
    notes: dict[str, Any],
) -> Figures:
    """Returns the export's summary, with `notes` at its top level. The outputs and the report arrive together."""
    with work.scratch("drafts") as scratch, ExitStack() as cleanup:
        drafts = {name: scratch / name for name in paths}
        results = [_write_and_score(name, bundles[name], draft, scorer) for name, draft in drafts.items()]
        problem = next(filter(None, (failure(result, options) for result in results)), None)

        moves = {}
        report = None
        if options.report is not None:
            report = user_path(options.report)
            first_bundle = bundles[results[0]["target"]]
            page = render_report(summarize(results, **notes), drafts, first_bundle, scorer.original, problem, scratch)
            page_draft = cleanup.enter_context(scratch_beside(report))
            page_draft.write_bytes(report_bytes(page))
            if not may_write(report, is_report, options.overwrite):
                report = set_aside(report, "new", paths.values())
            moves[page_draft] = report

        destinations = _destinations(paths, problem is None, options.overwrite, reserved=list(moves.values()))
        moves |= {drafts[name]: path for name, path in destinations.items()}
        put_together(moves)

    for result in results:
        result["path"] = str(destinations[result["target"]])
    summary = summarize(results, **notes, passed=problem is None)
    if report is not None:
        summary["report"] = str(report)
    if problem:
        raise GateError(f"{problem}. The result is kept as {summary['path']}", summary)
    return summary


def _write_and_score(name: str, bundle: Bundle, draft: Path, scorer: Scorer) -> Figures:
    target = get_target(name)
    target.write(bundle, draft)
    differences = target.text_differences(bundle, draft)
    return {"target": name, **scorer.figures(draft, bundle, target), "text_differences": differences}


def _destinations(paths: dict[str, Path], passed: bool, overwrite: bool, reserved: list[Path]) -> dict[str, Path]:
    """If one output cannot take its name then none does, so that those names never hold a mix of two exports."""
    if passed and all(may_write(path, get_target(name).replaces, overwrite) for name, path in paths.items()):
        return paths
    label = "new" if passed else "rejected"
    destinations: dict[str, Path] = {}
    for name, path in paths.items():
        destinations[name] = set_aside(path, label, [*reserved, *destinations.values()])
    return destinations


def summarize(results: list[Figures], **notes: Any) -> Figures:
    """The first target's figures stand at the top level, and every target's under `outputs`."""
    return {**results[0], **notes, "outputs": results}
