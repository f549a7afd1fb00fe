"""Run lm-eval's tasks on an exported model, in its own runtime."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from exporter.evaluate.quality import log_softmax
from exporter.job.progress import track
from exporter.job.reading import reading
from runtime_cpu.extras import extra
from runtime_cpu.model import Model

lm_eval = extra("lm_eval", "tasks")

from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # noqa: E402

_NEW_TOKENS = 256


class _Adapter(TemplateLM):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model, self._context = model, model.engine.context

    @property
    def eot_token_id(self) -> int:
        return (*self._model.vocabulary.stop_ids, 0)[0]

    @property
    def prefix_token_id(self) -> int:
        vocabulary = self._model.vocabulary
        return (*vocabulary.encode(vocabulary.special_tokens.get("bos_token", ""), False), self.eot_token_id)[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._model.vocabulary.encode(string, add_special_tokens is not False)

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        if not continuation:
            return 0.0, True
        ids = (context + continuation)[-self._context - 1 : -1]
        chances = log_softmax(self._model.logits(ids, len(continuation), reuse=True))
        return float(chances[np.arange(len(chances)), continuation].sum()), chances.argmax(1).tolist() == continuation

    def _loglikelihood_tokens(self, requests: list, **_: Any) -> list[tuple[float, bool]]:
        return [self._score(context, continuation) for _, context, continuation in track(requests, "Scoring answers")]

    def loglikelihood_rolling(self, requests: list, **_: Any) -> list[float]:
        def total(text: str) -> float:
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._context, 1)
            return sum(self._score(*make_disjoint_window(window))[0] for window in windows)

        return [total(*request.args) for request in track(requests, "Scoring texts")]

    def generate_until(self, requests: list, **_: Any) -> list[str]:
        return [self._generate(*request.args) for request in track(requests, "Generating answers")]

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        count, ends = min(options.get("max_gen_toks", _NEW_TOKENS), self._context // 2), options.get("until", [])
        temperature = options.get("temperature", 0) if options.get("do_sample", True) else 0
        ids, text = self.tok_encode(prompt)[count - self._context :], ""
        drawn = self._model.generate(
            ids, count, temperature, options.get("top_k", 0), options.get("top_p", 1), 0, seed=0
        )
        for piece in self._model.vocabulary.stream(drawn, after=ids):
            text += piece
            if found := [text.index(end) for end in ([ends] if isinstance(ends, str) else ends) if end and end in text]:
                return text[: min(found)]
        return text


def run_tasks(model: Model, tasks: list[str], limit: int | None) -> dict[str, dict[str, float]]:
    """Each task is one of lm-eval's names, or the path of a task's YAML file."""
    manager = TaskManager(include_defaults=not all(Path(task).is_file() for task in tasks))
    with reading(f"the tasks {', '.join(tasks)}"), redirect_stdout(sys.stderr):
        found = lm_eval.simple_evaluate(
            _Adapter(model), tasks=tasks, limit=limit, task_manager=manager, log_samples=False
        )
    return {
        task: {
            key.removesuffix(",none"): value for key, value in scores.items() if "," in key and isinstance(value, float)
        }
        for task, scores in found["results"].items()
    }
