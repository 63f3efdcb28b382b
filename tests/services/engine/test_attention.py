import pytest
import torch

from omnibus_services.engine.codec.sliding_window import SlidingWindowAttention


@pytest.mark.parametrize("can_sync", [False, True])
@pytest.mark.parametrize("window", [1, 4, 7])
def test_streams_in_any_chunks_attend_as_in_one_pass_however_often_their_rings_wrap(window, can_sync):
    chunks, generator = [1, 3, 9, 1, 7, 2], torch.Generator().manual_seed(0)
    queries = torch.randn(2, sum(chunks), 4, 8, generator=generator)
    new, slopes = torch.randn(2, sum(chunks), 2, 2, 8, generator=generator), torch.arange(4) / 10
    positions = torch.arange(sum(chunks))
    ago = positions[:, None] - positions
    mask = torch.where((ago >= 0) & (ago < window), -slopes[:, None, None] * ago, -torch.inf)
    whole = torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(1, 2), *new.permute(2, 0, 3, 1, 4), mask, enable_gqa=True
    )
    ring_buffers, slots = [torch.zeros(3, window, 2, 2, 8)], torch.tensor([2, 0])
    parts = [
        SlidingWindowAttention(ring_buffers, slots, span.expand(2, -1), slopes, can_sync).attend(
            0, queries[:, span], new[:, span], window
        )
        for span in positions.split(chunks)
    ]
    torch.testing.assert_close(torch.cat(parts, 1), whole.transpose(1, 2).flatten(2))
