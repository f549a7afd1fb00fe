"""Draw docs/quality.svg from quality.json: perplexity against file size, beside llama.cpp's.

python benchmarks/plot.py
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
ORIGINAL = 20.48
STOCK_FILE = 78.0, 21.33  # from stock_check.py
# MB and WikiText-2 perplexity. docs/benchmarks.md says how they were measured.
LLAMA_CPP = {
    "IQ2_XXS*": (69.7, 38.5),
    "Q4_0*": (77.7, 26.8),
    "IQ2_XXS": (83.8, 34.2),
    "Q2_K": (88.2, 25.7),
    "Q4_0": (91.9, 23.9),
    "Q4_K_M": (105.5, 21.3),
}


def main() -> None:
    results = {
        row: (each["MB"], each["wikitext2"]) for row, each in json.loads((HERE / "quality.json").read_text()).items()
    }
    sized = {f"--size {row}": results[row] for row in ("42MB", "55MB", "70MB")}
    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "svdllm", "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for label, points, style in (
        ("svdllm-export --size", sized, {"color": "#0b63b6", "marker": "o"}),
        (
            "svdllm-export, every layer factored",
            {"--bits 2": results["2bit"]},
            {"color": "#0b63b6", "marker": "s", "ls": ""},
        ),
        (
            "svdllm-export --target llama.cpp",
            {"--size 78MB": STOCK_FILE},
            {"color": "#0b63b6", "marker": "^", "ls": ""},
        ),
        (
            "llama.cpp with an importance matrix (*: 4-bit embedding)",
            LLAMA_CPP,
            {"color": "#c2571a", "marker": "^", "ls": ""},
        ),
    ):
        axes.plot(*zip(*points.values(), strict=True), label=label, **style)
        for name, point in points.items():
            axes.annotate(name, point, xytext=(5, 5), textcoords="offset points", fontsize=8)
    axes.axhline(ORIGINAL, color="gray", linestyle=":", label="the original, 271 MB")
    axes.set(xlabel="File size, MB", ylabel="WikiText-2 perplexity (lower is better)", xlim=(30, 115))
    axes.set_title("SmolLM2-135M-Instruct")
    axes.legend(frameon=True, fontsize=9)
    figure.savefig(HERE.parent / "docs/quality.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
