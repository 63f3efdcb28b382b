"""`Sampler.sample_with_ras`, with random numbers that are chosen so that each attempt's token is known."""

import numpy as np
import pytest
import torch

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.sampling import Sampler, SamplingParams

VOCAB = 10


@pytest.fixture(params=[False, True], ids=["eager", "graphs"])
def sampler(request):
    return Sampler(Placement(torch.device("cpu"), torch.float32, graphs=request.param))


def sample(sampler, first, second, recent, max_repeats, **options):
    """From even odds, the attempts draw `first` and `second`, which are [rows, codebooks]."""
    drawn = torch.tensor([first, second]).transpose(0, 1)
    params = torch.tensor(SamplingParams(temperature=1).as_row()).repeat(len(first), 2, 1)
    logits = torch.zeros(len(first), len(first[0]), VOCAB)
    return sampler.sample_with_ras(
        logits, params, (drawn + 0.5) / VOCAB, torch.tensor(recent), torch.tensor(max_repeats), **options
    ).tolist()


@pytest.mark.parametrize(
    ("history", "expected"),
    [([1, 1, 1, 1], 3), ([3, 1, 1, 1], 3), ([3, 1, 3, 1], 7), ([3, 3, 3, 3], 7), ([7, 3, 7, 3], 7)],
    ids=["fresh", "below the threshold", "at the threshold", "above it", "the second attempt is final"],
)
def test_a_token_is_resampled_once_it_has_occurred_max_repeats_times(sampler, history, expected):
    assert sample(sampler, [[3]], [[7]], [[[token] for token in history]], [2]) == [[expected]]


def test_the_second_attempt_may_repeat_the_token_unless_it_is_excluded(sampler):
    assert sample(sampler, [[3]], [[3]], [[[3]]], [1]) == [[3]]
    assert sample(sampler, [[3]], [[3]], [[[3]]], [1], exclude_repeat=True) == [[4]]
    assert sample(sampler, [[3]], [[3]], [[[1]]], [1], exclude_repeat=True) == [[3]]


def test_each_codebook_counts_and_excludes_only_its_own_token(sampler):
    recent = [[[3, 3, 4], [3, 3, 4]]]
    assert sample(sampler, [[3, 4, 4]], [[7, 8, 9]], recent, [2]) == [[7, 4, 9]]
    assert sample(sampler, [[3, 4, 4]], [[4, 8, 3]], recent, [2], exclude_repeat=True) == [[5, 4, 3]]


def test_each_row_has_its_own_history_and_threshold(sampler):
    recent = [[[3], [3]], [[3], [3]], [[1], [1]], [[3], [1]]]
    assert sample(sampler, [[3]] * 4, [[6], [7], [8], [9]], recent, [2, 3, 1, 1]) == [[6], [3], [3], [9]]


def test_the_second_attempt_has_its_own_parameters(sampler):
    greedy, unrestricted = (
        SamplingParams(temperature=1, top_k=1).as_row(),
        SamplingParams(temperature=1).as_row(),
    )
    params, uniform = torch.tensor(np.array([[greedy, unrestricted]])), torch.full((1, 2, 1), 0.99)
    logits = torch.eye(VOCAB)[3].view(1, 1, VOCAB)
    assert (
        sampler.sample_with_ras(logits, params, uniform, torch.tensor([[[1]]]), torch.tensor([1])).item() == 3
    )
    assert (
        sampler.sample_with_ras(logits, params, uniform, torch.tensor([[[3]]]), torch.tensor([1])).item() == 9
    )
