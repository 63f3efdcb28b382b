import pytest
import torch

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.sampling import Sampler, SamplingParams


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"logit_bias": {5: 100}}, [5, 5, 5, 5]),
        ({"temperature": 2, "top_p": 0}, [0, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 0, 0, 0]),
    ],
)
def test_penalties_count_the_generated_tokens(settings, expected):
    logits, sample, sampling = (
        torch.zeros(1, 30),
        Sampler(Placement(torch.device("cpu"), torch.float32, graphs=False), 1, 30),
        SamplingParams(**settings),
    )
    logits[0, :2] = torch.tensor([3, 2])
    for _ in range(2):  # The slot's second request starts afresh.
        sample.begin(0, sampling)
        tokens, slots, params = [], torch.tensor([0]), torch.tensor(sampling.as_row()[None])
        for uniform in torch.tensor([[0.1], [0.9], [0.5], [0.99]]):
            sample.count(slots, token := sample(logits, slots, params, uniform))
            tokens.append(int(token))
        assert tokens == expected
