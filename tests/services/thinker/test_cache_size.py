"""How many chats the KV cache admits for models of published sizes, and how much memory it takes."""

from contextlib import ExitStack

import pytest
import torch
from transformers import AutoConfig, LlamaConfig, Qwen3Config

from omnibus.errors import SetupError
from omnibus_services.engine.kvcache.sizing import bytes_per_token
from omnibus_services.engine.layers.backbone import Backbone, convert_config
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.device import Placement, choose_placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.llm_engine import LLMEngine, Prompt
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.jobs import Until
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.chat_engine import fast_context, size_cache
from omnibus_services.thinker.options import ThinkerOptions
from tests.support.checkpoints import tiny_chat
from tests.support.pretend_cuda import pretend_cuda

L4, H100 = 23.58e9, 85.0e9  # These are sold as 24 GB and 80 GB.
META = Placement(torch.device("meta"), torch.bfloat16, graphs=False)
QWEN3_8B = Qwen3Config(
    hidden_size=4096,
    intermediate_size=12288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=40960,
)
SMOLLM2_135M = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    max_position_embeddings=8192,
)


def size_on(card, config, weights, **options):
    with pretend_cuda([card]) as machine:
        machine.reserved, machine.others = weights, 0.5e9
        placement = choose_placement(ModelSpec("m", "s", "cuda"), torch.bfloat16)
        return size_cache(config, convert_config(config), placement, ThinkerOptions(**options))


def gigabytes(size, config):
    return size.pages * size.page_size * bytes_per_token(convert_config(config), META) / 1e9


def count_admitted(folder, size, tokens):
    """Open different chats on a tiny model with a cache of this size, until one has to wait."""
    backbone = Backbone(AutoConfig.from_pretrained(folder), Weights(folder, META))
    engine = LLMEngine(backbone, linear(backbone.embed.rows, None, META), META, size)
    with ExitStack() as chats:
        for count in range(size.slots):
            chat = chats.enter_context(engine.open_chat(Prompt([count] * tokens), SamplingParams()))
            if isinstance(next(engine.next_token(chat)), Until):
                return count
    return size.slots


@pytest.mark.parametrize(("card", "chats", "context"), [(L4, 24, 32_000), (H100, 200, 40_960)])
def test_qwen3_8b_admits_chats_by_their_tokens(tmp_path, card, chats, context):
    size = size_on(card, QWEN3_8B, 16.4e9)
    admitted = count_admitted(tiny_chat.checkpoint(tmp_path), size, tokens=1000)
    assert chats <= admitted <= size.pages * size.page_size // 1000
    assert size.context >= context


def test_a_small_model_leaves_the_card_to_others():
    size = size_on(H100, SMOLLM2_135M, 0.27e9)
    assert (size.slots, size.context) == (64, 8192)
    assert gigabytes(size, SMOLLM2_135M) < 1.1


def test_the_cache_is_no_larger_than_its_batch_and_context_need():
    size = size_on(H100, QWEN3_8B, 16.4e9, max_batch=4, max_context=1024)
    assert size.pages * size.page_size == 4 * 1024


def test_a_larger_model_stays_fast_for_more_tokens():
    assert 1400 < fast_context(SMOLLM2_135M) < 1600 < 10_000 < fast_context(QWEN3_8B)


def test_the_operators_size_replaces_the_default():
    assert 7.99 < gigabytes(size_on(H100, SMOLLM2_135M, 0.27e9, cache_megabytes=8000), SMOLLM2_135M) <= 8


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"cache_megabytes": 100, "max_context": 1000}, "max_context to 640"), ({"cache_megabytes": 1}, "more")],
)
def test_a_context_that_cannot_fit_is_refused(options, advice):
    with pytest.raises(SetupError, match=advice):
        size_on(H100, QWEN3_8B, 16.4e9, **options)
