"""Ask a model twenty everyday questions, and count the replies that end their turn without looping.

python benchmarks/replies.py model.gguf > docs/replies.md
"""

import sys
from collections import Counter

import runtime_cpu

MAX_TOKENS = 200
LOOP_LENGTH, LOOP_REPEATS = 6, 3
QUESTIONS = [
    "What is the capital of France?",
    "How do I boil an egg?",
    "Why is the sky blue?",
    "Can you suggest a name for my cat?",
    "What should I pack for a day at the beach?",
    "How many days are there in a week?",
    "Who wrote Romeo and Juliet?",
    "What is a good breakfast before school?",
    "How can I sleep better?",
    "Write a short thank-you note to my neighbour.",
    "What do bees make?",
    "Is it safe to drink rain water?",
    "Which planet is closest to the Sun?",
    "How often should I water a cactus?",
    "What is the difference between a frog and a toad?",
    "Tell me a joke.",
    "Good morning! How are you today?",
    "What does a dentist do?",
    "How do I say thank you in Spanish?",
    "Give me one tip for saving money.",
]


def loops(tokens: list[int]) -> bool:
    runs = Counter(tuple(tokens[at : at + LOOP_LENGTH]) for at in range(len(tokens) - LOOP_LENGTH + 1))
    return max(runs.values(), default=0) >= LOOP_REPEATS


def main() -> None:
    model, sections, passed = runtime_cpu.load(sys.argv[1]), [], 0
    for question in QUESTIONS:
        tokens = list(model.generate(model.encode_chat([{"role": "user", "content": question}]), MAX_TOKENS, seed=0))
        faults = ["does not end"] * (len(tokens) == MAX_TOKENS) + ["loops"] * loops(tokens)
        passed += not faults
        verdict = f" ({', '.join(faults)})" if faults else ""
        sections.append(f"**{question}**{verdict}\n\n````text\n{model.decode(tokens)}\n````")
    print(
        f"# Sample replies\n\nUnedited output of `python benchmarks/replies.py {sys.argv[1].rpartition('/')[2]}`, "
        f"with the default sampling and seed 0.\n{passed} of {len(QUESTIONS)} replies end within {MAX_TOKENS} tokens "
        f"and have no loop, which is any {LOOP_LENGTH} tokens occurring {LOOP_REPEATS} times.\n"
        "That count says nothing of whether a reply is true.\n",
        "\n\n".join(sections),
        sep="\n",
    )


if __name__ == "__main__":
    main()
