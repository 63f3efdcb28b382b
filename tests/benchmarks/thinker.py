"""What the benchmarks of the thinker share: chats that no cache has seen, and timing one side at a time."""

import asyncio
import secrets
import time

import torch
import transformers

from omnibus_services.thinker.llama.files import REPOSITORY

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def fresh_system():
    """No earlier request began like this one, so none of its prompt is cached."""
    return {"role": "system", "content": f"{secrets.randbelow(10**6):06}. You are a helpful assistant."}


def user(content):
    return {"role": "user", "content": content}


async def timed(work):
    await asyncio.sleep(0.3)  # The other side's threads spin for a while after a run.
    started = time.perf_counter()
    result = await work if asyncio.iscoroutine(work) else work()
    return time.perf_counter() - started, result


class Transformers:
    """The default thinker in transformers, in float32."""

    def __init__(self):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY, padding_side="left")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
        self.model.to(DEVICE)

    def encode(self, chats):
        return self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(DEVICE)

    def generate(self, chats, **limits):
        inputs = self.encode(chats)
        written = self.model.generate(**inputs, do_sample=False, **limits)
        return written[:, inputs["input_ids"].shape[1] :].tolist()
