"""A page of a model's replies to everyday questions."""

from collections import Counter
from pathlib import Path

import runtime_cpu

MAX_TOKENS = 200
LOOP_LENGTH = 6
LOOP_REPEATS = 3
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


def _loops(tokens: list[int]) -> bool:
    runs = Counter(tuple(tokens[start : start + LOOP_LENGTH]) for start in range(len(tokens) - LOOP_LENGTH + 1))
    return max(runs.values(), default=0) >= LOOP_REPEATS


def replies_page(file: Path) -> str:
    model = runtime_cpu.load(file)
    sections = []
    passed = 0
    for question in QUESTIONS:
        prompt = model.encode_chat([{"role": "user", "content": question}])
        tokens = list(model.generate(prompt, MAX_TOKENS, seed=0))
        faults = []
        if len(tokens) == MAX_TOKENS:
            faults.append("does not end")
        if _loops(tokens):
            faults.append("loops")
        if not faults:
            passed += 1
        verdict = f" ({', '.join(faults)})" if faults else ""
        sections.append(f"**{question}**{verdict}\n\n````text\n{model.decode(tokens)}\n````")
    introduction = (
        f"Unedited output of `python -m benchmarks quality replies {file.name}`, "
        "with the default sampling and seed 0.\n"
        f"{passed} of {len(QUESTIONS)} replies end within {MAX_TOKENS} tokens and have no loop, "
        f"which is any {LOOP_LENGTH} tokens occurring {LOOP_REPEATS} times.\n"
        "That count says nothing of whether a reply is true."
    )
    return "\n\n".join(["# Sample replies", introduction, *sections])
