"""ARC-Easy accuracy of exported files, beside the original in lm-eval's own transformers back end.

python benchmarks/arc_easy.py arc-easy-test.jsonl [--original MODEL] [FILE ...]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from alternate import json_of

TASK = {
    "task": "arc_easy_file",
    "dataset_path": "json",
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "{{query}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")],
}


def report(name: object, scores: dict[str, float]) -> None:
    print(f"| {name} | {100 * scores['acc']:.2f} | {100 * scores['acc_norm']:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--original", help="a hub id or folder")
    args = parser.parse_intermixed_args()
    task = TASK | {"dataset_kwargs": {"data_files": {"test": str(args.questions.resolve())}}}
    print("| model | accuracy | length-normalized |\n|---|---|---|")
    if args.original:
        from lm_eval import simple_evaluate

        settings = {"pretrained": args.original, "dtype": "float32"}
        results = simple_evaluate("hf", settings, [dict(task)], device="cpu", batch_size=16)["results"][task["task"]]
        report(args.original, {key.partition(",")[0]: value for key, value in results.items()})
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "task.yaml")).write_text(json.dumps(task))  # JSON is YAML
        for file in args.files:
            figures = json_of(Path(sys.executable).with_name("svdllm"), "eval", file, "--tasks", path, "--json")
            report(file.name, figures["tasks"][task["task"]])


if __name__ == "__main__":
    main()
