"""Drives the LLM engine on a scheduler, from tokens to tokens."""

import asyncio
import random

import torch
import transformers

from omnibus import Text
from omnibus_services.engine.kvcache.sizing import size_kv_cache
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.lm_head import load_lm_head
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.llm_engine import LLMEngine, Prompt
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.jobs import YIELD_SLOT
from omnibus_services.runtime.scheduler import Scheduler
from tests.support.pacing import wait_for_event_loop

EAGER = Placement(torch.device("cpu"), torch.float32, graphs=False)
NEW_TOKENS = 20


def random_tokens(length, seed=0):
    return random.Random(seed).choices(range(400), k=length)


def load_parts(folder, placement=EAGER):
    weights = Weights(folder, placement)
    decoder = Backbone(transformers.AutoConfig.from_pretrained(folder), weights)
    head = load_lm_head(
        weights, "lm_head.weight" if "lm_head.weight" in weights else "model.embed_tokens.weight"
    )
    weights.check_all_taken()
    return decoder, head


class Generator:
    def __init__(self, folder, placement=EAGER, slots=6, tokens=1 << 20):
        size = size_kv_cache(placement, slots, 512, tokens)
        self.engine = LLMEngine(*load_parts(folder, placement), placement, size)
        self.scheduler = Scheduler(cache_slots=slots)
        self.reused = []  # This has the cached tokens of each start, and of each resumption.

    async def __call__(self, prompt, allowed=None, new=NEW_TOKENS, **sampling):
        prompt, params = prompt if isinstance(prompt, Prompt) else Prompt(prompt), SamplingParams(**sampling)

        def job():
            output = []
            while len(output) < new:
                with self.engine.open_chat(prompt, params, output) as chat:
                    if allowed is not None:
                        self.engine.restrict(chat, allowed)
                    while len(output) < new and (len(chat.tokens) == 1 or self.engine.make_room(chat)):
                        output.append((yield from self.engine.next_token(chat)))
                        yield Text(text="", token_ids=output[-1:])
                    self.reused.append(chat.sequence.num_cached_tokens)
                yield YIELD_SLOT

        return [frame.token_ids[0] async for frame in self.scheduler.run(job())]

    def watch_passes(self):
        """Return a list that receives the rows and the tokens of each pass through the backbone."""
        shapes, loop = [], asyncio.get_running_loop()

        def note_shape(hidden, residual, *_):
            shapes.append(tuple(hidden.shape[:2]))
            wait_for_event_loop(loop)
            return hidden, residual

        self.engine._model.backbone.layers.append(note_shape)
        return shapes
