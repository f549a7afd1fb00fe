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
from runtime_cpu.io.files import user_path
from runtime_cpu.model import Model

lm_eval = extra("lm_eval", "tasks")

from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # noqa: E402

_NEW_TOKENS = 256


class _Adapter(TemplateLM):
    """An exported model as lm-eval expects one. The public names, and `_loglikelihood_tokens`, are lm-eval's."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        self._context = model.engine.context

    @property
    def eot_token_id(self) -> int:
        stop_ids = self._model.vocabulary.stop_ids
        return stop_ids[0] if stop_ids else 0

    @property
    def prefix_token_id(self) -> int:
        vocabulary = self._model.vocabulary
        bos = vocabulary.encode(vocabulary.special_tokens.get("bos_token", ""), add_special_tokens=False)
        return bos[0] if bos else self.eot_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._model.vocabulary.encode(string, add_special_tokens is not False)

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """log p(continuation | context), and whether greedy decoding would write it."""
        if not continuation:
            return 0.0, True
        ids = (context + continuation)[-self._context - 1 : -1]
        log_probabilities = log_softmax(self._model.logits(ids, len(continuation), reuse=True))
        total = log_probabilities[np.arange(len(continuation)), continuation].sum()
        is_greedy = log_probabilities.argmax(1).tolist() == continuation
        return float(total), is_greedy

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
        """`options` are a task's `generation_kwargs`."""
        new_tokens = min(options.get("max_gen_toks", _NEW_TOKENS), self._context // 2)
        until = options.get("until", [])
        stop_texts = [until] if isinstance(until, str) else until
        ids = self.tok_encode(prompt)[new_tokens - self._context :]
        generated = self._model.generate(
            ids,
            max_new_tokens=new_tokens,
            temperature=options.get("temperature", 0) if options.get("do_sample", True) else 0,
            top_k=options.get("top_k", 0),
            top_p=options.get("top_p", 1),
            repeat_penalty=options.get("repetition_penalty", 1.0),
            seed=0,
        )
        text = ""
        for piece in self._model.vocabulary.stream(generated, after=ids):
            text += piece
            stops = [text.index(stop) for stop in stop_texts if stop and stop in text]
            if stops:
                return text[: min(stops)]
        return text


def run_tasks(model: Model, tasks: list[str], limit: int | None) -> dict[str, dict[str, float]]:
    """Each task is one of lm-eval's names, or the path of a task's YAML file."""
    tasks = [str(user_path(task)) if task.startswith("~") else task for task in tasks]
    with reading(f"the tasks {', '.join(tasks)}"), redirect_stdout(sys.stderr):
        manager = TaskManager(include_defaults=not all(Path(task).is_file() for task in tasks))
        evaluation = lm_eval.simple_evaluate(
            _Adapter(model), tasks=tasks, limit=limit, task_manager=manager, log_samples=False
        )
    return {task: _metrics(results) for task, results in evaluation["results"].items()}


def _metrics(results: dict[str, Any]) -> dict[str, float]:
    """lm-eval names a score "metric,filter", and lists it among other facts about the task."""
    scores = {key: value for key, value in results.items() if "," in key and isinstance(value, float)}
    return {key.removesuffix(",none"): value for key, value in scores.items()}
