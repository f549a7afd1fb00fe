"""The repeat penalty, against transformers' own."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import RepetitionPenaltyLogitsProcessor

from runtime_cpu import InputError
from runtime_cpu.loading import open_bundle
from runtime_cpu.sampling import Sampler
from tests import tiny


def penalized(logits, history, penalty):
    processor = RepetitionPenaltyLogitsProcessor(penalty)
    return processor(torch.tensor([history[-64:]]), torch.tensor(logits)[None])[0].numpy()


@given(penalty=st.sampled_from([0.5, 1.0, 1.1, 3.0]), shift=st.sampled_from([-9, 0, 9]), seed=st.integers(0, 99))
def test_the_penalty_is_that_of_transformers_over_the_last_64_tokens(penalty, shift, seed):
    rng = np.random.default_rng(seed)
    logits, history = rng.standard_normal(70, np.float32) + shift, rng.integers(70, size=100).tolist()
    ranking = np.argsort(-penalized(logits, history, penalty)).tolist()
    assert Sampler(0, 0, 1, penalty, 0)(logits, history) == ranking[0]
    hot = Sampler(1000, 5, 1, penalty, 0)
    assert {hot(logits, history) for _ in range(100)} == set(ranking[:5])


def test_generation_penalizes_the_prompt_too():
    model, history = open_bundle(tiny.random_bundle(), 1, 100), tiny.token_ids(60)
    for token in model.generate(history, 20, temperature=0, repeat_penalty=1.5, stop_ids=[]):
        assert token == penalized(model.logits(history)[-1], history, 1.5).argmax()
        history.append(token)


@pytest.mark.parametrize("top", [-50, 3, 20, 5000])
@pytest.mark.parametrize("options", [{}, {"repeat_penalty": 1}, {"repeat_penalty": 0}])
def test_defaults_keep_a_token_that_the_model_is_sure_of(top, options, monkeypatch):
    model, logits = open_bundle(tiny.random_bundle(), 1, 100), np.full((1, 345), top - 30, np.float32)
    logits[0, 7:9] = top, top - 2.6
    monkeypatch.setattr(model.engine, "feed", lambda *_: logits)
    assert list(model.generate([7], 90, seed=0, **options)) == [7] * 90


@pytest.mark.parametrize("penalty", [-1, float("nan"), float("inf")])
def test_bad_penalties(penalty):
    with pytest.raises(InputError, match="repeat penalty"):
        Sampler(1, 0, 1, penalty, 0)
