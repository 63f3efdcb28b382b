"""The one-token LM draws only what it may, and penalises as transformers does."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from omnibus_services.engine.layers.token_lm import TokenLM, TokenLMConfig
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.model import MORE_FRAMES, NO_FRAME
from omnibus_services.engine.sampling import SamplingParams

CPU = Placement(torch.device("cpu"), torch.float32, graphs=False)


def build(**config):
    """The head is the identity, so a hidden state is the logits of the whole vocabulary."""
    tokens = TokenLMConfig(codes=range(6, 12), end_tokens=[1], **config)
    return TokenLM(tokens, SimpleNamespace(config=None), None, torch.eye(12), CPU)


def draw(lm, logits, prompt=(0, 0), step=0, min_tokens=0, **params):
    utterance = lm.utterance(prompt, SamplingParams(**params).as_row(), 9, min_tokens)
    inputs = {name: torch.tensor(np.array(utterance.steps[name])) for name in ("params", "min_tokens")}
    hidden, history = logits[None, None], torch.tensor(utterance.history)[None].float()
    output = lm.draw(
        hidden, lm.head(hidden), history, torch.tensor([step]), uniform=torch.zeros(1, 1, 1), **inputs
    )
    return output.values.item(), output.finish_flag.item()


def test_it_draws_text_only_if_it_may_and_ends_only_after_the_least_length():
    logits = torch.tensor([0, 8, 0, 9, 0, 0, 0, 7, 0, 0, 0, 0.0])
    assert draw(build(text_tokens=range(6)), logits) == (3, MORE_FRAMES)
    assert draw(build(), logits, step=1, min_tokens=2) == (7, MORE_FRAMES)
    assert draw(build(), logits, step=2, min_tokens=2) == (1, NO_FRAME)


def test_a_code_is_a_frame_and_text_is_not():
    assert [len(build().frames_of([np.float32([token])])) for token in (5, 6, 11)] == [0, 1, 1]
    assert build().frames_of([np.float32([8])]) == [2]


@pytest.mark.parametrize("seed", range(20))
def test_the_repetition_penalty_is_that_of_transformers(seed):
    generator = torch.Generator().manual_seed(seed)
    logits, prompt = torch.randn(12, generator=generator), torch.randint(12, (9,), generator=generator)
    lm = build(text_tokens=range(6), penalty_window=16, penalises_prompt=True)
    expected = RepetitionPenaltyLogitsProcessor(9.0)(prompt[None], logits[None]).argmax()
    assert draw(lm, logits, prompt.tolist(), repetition_penalty=9)[0] == expected
