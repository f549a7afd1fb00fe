"""Options that cannot be met are refused by name."""

import pytest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 1.0}, "share removed"),
        ({"ratio": -0.1}, "share removed"),
        ({"ratio": float("nan")}, "share removed"),
        ({"ratio": 0.95}, "the most for this model is 0.75"),
        ({"bits": 4, "kv_ratio": 0.9}, "the most for this model is 0.75"),
        ({"bits": 5}, "--bits must be one of"),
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
