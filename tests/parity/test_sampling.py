"""Compares the sampler with transformers' logits processors."""

import pytest
import torch
import transformers

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.sampling import Sampler, SamplingParams

LOGITS = torch.randn(1, 30, generator=torch.Generator().manual_seed(3)) * 2
DRAWS = 4000


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 4},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"top_k": 6, "top_p": 0.8},
        {"repetition_penalty": 3.0},
    ],
)
def test_tokens_come_as_often_as_transformers_would_draw_them(settings, graphs):
    prompt = LOGITS.topk(2).indices
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    settings = settings | {"temperature": 1.3}
    chain = transformers.LogitsProcessorList(
        make(settings[key]) for key, make in processors.items() if key in settings
    )
    (expected,) = chain(prompt, LOGITS).softmax(-1)

    sample, sampling = (
        Sampler(Placement(torch.device("cpu"), torch.float32, graphs), 1, 30),
        SamplingParams(**settings, seed=1),
    )
    sample.begin(0, sampling, prompt[0].tolist())
    params = torch.tensor(sampling.as_row()).repeat(DRAWS, 1)
    uniform = torch.rand(DRAWS, generator=torch.Generator().manual_seed(1))
    tokens = sample(LOGITS.repeat(DRAWS, 1), torch.zeros(DRAWS, dtype=int), params, uniform)
    shares = tokens.bincount(minlength=30) / DRAWS
    assert (shares - expected).abs().max() < 0.025
    assert not shares[expected == 0].any()
