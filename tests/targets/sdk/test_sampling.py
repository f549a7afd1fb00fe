"""The C library's repeat penalty is Python's."""

import ctypes

import runtime_cpu
from tests import tiny
from tests.targets.sdk.test_library import call, feed, made, sdk  # noqa: F401


class Sampling(ctypes.Structure):
    _fields_ = (
        ("temperature", ctypes.c_float),
        ("top_k", ctypes.c_int32),
        ("top_p", ctypes.c_float),
        ("repeat_penalty", ctypes.c_float),
    )


def test_the_penalty_covers_the_last_tokens_fed(call, gguf_path):  # noqa: F811
    model, prompt = runtime_cpu.load(gguf_path), tiny.tokenizer().encode(tiny.text(20)).ids[:55]
    context = made(call, "context_new", made(call, "open", str(gguf_path).encode()), 1, 0)
    replies = []
    for penalty in (0, 1, 4):
        call("reset", context)
        feed(call, context, prompt)
        replies.append([])
        for _ in range(30):
            token = made(call, "sample", context, ctypes.byref(Sampling(0, 0, 1, penalty)), kind=ctypes.c_int32).value
            feed(call, context, [token])
            replies[-1].append(token)
        assert replies[-1] == list(model.generate(prompt, 30, temperature=0, repeat_penalty=penalty, stop_ids=[]))
    assert replies[0] == replies[1] != replies[2]
