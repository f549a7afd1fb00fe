"""A forked child can use a model that another thread was running."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, threading, time
import runtime_cpu

model = runtime_cpu.load(sys.argv[1], threads=2)
wanted, stop = model.logits([3, 4, 5]), threading.Event()

def generate():
    while not stop.is_set():
        model.logits(range(100))

thread = threading.Thread(target=generate)
thread.start()
statuses = []
for _ in range(5):
    time.sleep(0.01)
    child = os.fork()
    if not child:
        signal.alarm(20)
        sys.exit(int(abs(model.logits([3, 4, 5], last=1, reuse=True) - wanted[-1]).max() > 1e-3))
    statuses.append(os.waitpid(child, 0)[1])
stop.set()
print(statuses)
"""


@pytest.mark.parametrize("path", ["gguf_path", "onnx_path"])
def test_fork_during_a_step(path, request):
    done = subprocess.run([sys.executable, "-c", SCRIPT, request.getfixturevalue(path)], capture_output=True, text=True)
    assert done.stdout == "[0, 0, 0, 0, 0]\n", done.stderr
