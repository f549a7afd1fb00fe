"""Options that cannot be met are refused by name."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 1.0}, "share removed"),
        ({"ratio": -0.1}, "share removed"),
        ({"ratio": float("nan")}, "share removed"),
        ({"ratio": 0.95}, "the most for this model is 0.75"),
        ({"bits": 4, "kv_ratio": 0.9}, "the most for this model is 0.75"),
        ({"bits": 0.5}, "--bits must be 1 to 16"),
        ({"bits": 7, "ratio": 0.2}, "--bits must be one of"),
        ({"target": "coreml"}, "--target must be one of"),
        ({"size": "big"}, "such as 55MB"),
        ({"size": "1MB", "bits": 2}, "drop --bits"),
        ({"model": "./missing"}, "not a folder"),
        ({"calibration": "missing.txt"}, "cannot read missing.txt"),
        ({"calibration": "data.parquet"}, "cannot read data.parquet"),
        ({"device": "mps"}, "no such device"),
        ({"revision": "main"}, "is a folder"),
        ({"search_trials": 3}, "needs --method dipsvd"),
        ({"memory": "lots"}, "--memory takes bytes"),
    ],
)
def test_options(refused, options, message):
    refused(message, **options)


def test_a_huge_hub_timeout_is_one_that_the_system_can_wait_for():
    script = "import exporter, os, select; from huggingface_hub import constants as c; r, w = os.pipe(); "
    script += "p = select.poll(); p.register(w); print(len(p.poll(1000 * c.HF_HUB_ETAG_TIMEOUT)))"
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": "1500000000"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).strip() == b"1"
