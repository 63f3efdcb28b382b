"""Trains a tiny language model until greedy decoding gives a few fixed replies."""

import torch

# Below this loss, the right token has over 80% of the probability, so rounding cannot change a reply.
_MAX_LOSS = 0.2
_MAX_STEPS = 300


def memorize(parameters, compute_losses, learning_rate):
    """Train until every loss is small. `compute_losses` returns a tensor with one loss for each token.

    One thread makes the weights independent of the number of cores, and is no slower at this size.
    """
    threads = torch.get_num_threads()
    optimizer = torch.optim.Adam(parameters, learning_rate, betas=(0.8, 0.95), fused=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # A sharp softmax underflows, and denormal numbers are slow.
    try:
        for _ in range(_MAX_STEPS):
            losses = compute_losses()
            if losses.max() < _MAX_LOSS:
                return
            optimizer.zero_grad()
            (losses.sum() / 100).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
    raise AssertionError(f"After {_MAX_STEPS} steps, a token still has a loss of {losses.max():.2f}.")
