"""The plot of perplexity against file size."""

from pathlib import Path

from benchmarks.tables import Table

type Points = dict[str, tuple[float, float]]
"""MB and WikiText-2 perplexity, by label."""

# docs/benchmarks.md says how these were measured.
ORIGINAL_PERPLEXITY = 20.48
LLAMA_CPP_TARGET: Points = {"--size 78MB": (78.0, 21.33)}
LLAMA_QUANTIZE: Points = {
    "IQ2_XXS*": (69.7, 38.5),
    "Q4_0*": (77.7, 26.8),
    "IQ2_XXS": (83.8, 34.2),
    "Q2_K": (88.2, 25.7),
    "Q4_0": (91.9, 23.9),
    "Q4_K_M": (105.5, 21.3),
}

_BLUE = "#0b63b6"
_ORANGE = "#c2571a"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "svdllm", "axes.spines.top": False, "axes.spines.right": False}


def draw(results: Table, output: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update(_STYLE)
    figure, axes = pyplot.subplots(figsize=(7.5, 4), layout="constrained")

    def add_series(label: str, points: Points, color: str, style: str) -> None:
        sizes, perplexities = zip(*points.values(), strict=True)
        axes.plot(sizes, perplexities, style, label=label, color=color)
        for name, point in points.items():
            axes.annotate(name, point, xytext=(5, 5), textcoords="offset points", fontsize=8)

    ours = {name: (row["MB"], row["wikitext2"]) for name, row in results.items()}
    untrained = {"--bits 2": ours["2bit-none"], "--size 55MB": ours["55MB-none"]}
    add_series("svdllm-export --effort none", untrained, _BLUE, "o-")
    add_series("svdllm-export --target llama.cpp", LLAMA_CPP_TARGET, _BLUE, "^")
    add_series("llama.cpp with an importance matrix (*: 4-bit embedding)", LLAMA_QUANTIZE, _ORANGE, "^")
    axes.axhline(ORIGINAL_PERPLEXITY, color="gray", linestyle=":", label="the original, 271 MB")
    axes.set(xlabel="File size, MB", ylabel="WikiText-2 perplexity (lower is better)", xlim=(30, 115))
    axes.set_title("SmolLM2-135M-Instruct")
    axes.legend(frameon=True, fontsize=9)
    figure.savefig(output, metadata={"Date": None, "Creator": None})
