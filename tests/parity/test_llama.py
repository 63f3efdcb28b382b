"""Compares the Llama thinker with transformers, on SmolLM2's real weights."""

import asyncio

import pytest
import torch
import transformers

from omnibus import Client
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.llama.files import REPOSITORY
from tests.support.hardware import each_device
from tests.support.texts import EIGHT, PARAGRAPH

pytestmark = pytest.mark.real_weights

MAX_TOKENS = 16
CHATS = [
    [{"role": "user", "content": text}] for text in (*EIGHT[:3], PARAGRAPH * 2, "Hi", "Répète : 你好 🙂")
]


async def answer(stage, chat):
    request = {"messages": chat, "temperature": 0, "max_tokens": MAX_TOKENS}
    *frames, end = [frame async for frame in await stage.accept(request, None)]
    tokens = [token for frame in frames for token in frame.token_ids]
    return tokens, "".join(frame.text for frame in frames), end.finish_reason


@torch.inference_mode()
def predict_each_token(model, prompt, reply):
    """Return the greedy token after each prefix of the reply, up to the end-of-sequence token.

    This equals the reply only if greedy decoding gives the reply, and takes a single pass.
    """
    logits = model(torch.tensor([prompt + reply]), logits_to_keep=len(reply) + 1).logits[0]
    tokens, eos = logits.argmax(-1).tolist()[:MAX_TOKENS], model.generation_config.eos_token_id
    return tokens[: tokens.index(eos) + 1] if eos in tokens else tokens


@each_device
async def test_greedy_float32_tokens_equal_transformers_alone_and_in_a_batch(device):
    stage = family_of(REPOSITORY).load(ModelSpec("thinker", REPOSITORY, device, "float32"), Client())
    alone = await answer(stage, CHATS[0])
    together = await asyncio.gather(*(answer(stage, chat) for chat in CHATS))
    assert alone == together[0]
    assert [finish_reason for *_, finish_reason in together[3:5]] == ["length", "stop"]

    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    for chat, (tokens, text, _) in zip(CHATS, together, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert tokens == predict_each_token(model, prompt, tokens)
        assert text == tokenizer.decode(tokens, skip_special_tokens=True)
