"""`python -m tests.staged OPTIONS [STAGE]` exports with brief training, and says what work it did.

With a stage, it kills itself with SIGKILL just after it saves progress in the folder of that name.
"""

import json
import os
import signal
import sys

import exporter
from exporter.compress import fitting
from exporter.job import workspace
from exporter.job.options import EFFORTS, Effort
from exporter.recover.student import Student

options, stage = json.loads(sys.argv[1]), sys.argv[2:]
EFFORTS["standard"] = Effort(24, options.pop("steps"), 24)
work = {"solved": 0, "trained": 0}
save = workspace.Workspace.save


def counted(function, kind):
    def call(*arguments):
        work[kind] += 1
        return function(*arguments)

    return call


def save_and_die(self, name, tensors):
    save(self, name, tensors)
    if self.folder.name in stage and str(name).startswith("after-"):
        os.kill(os.getpid(), signal.SIGKILL)


def write_and_die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


workspace.Workspace.save = save_and_die
fitting.fit_layer = counted(fitting.fit_layer, "solved")
Student.backpropagate = counted(Student.backpropagate, "trained")
if stage == ["drafts"]:
    from exporter.evaluate.verification import Scorer

    Scorer.figures = write_and_die
summary = exporter.export(**options)
sys.stdout.write(json.dumps(work | {key: summary.get(key) for key in ("perplexity", "kl_divergence")}) + "\n")
