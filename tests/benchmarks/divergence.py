"""The KL divergence of the default thinker's next-token distributions from those of transformers in float32.

    .venv/bin/python -m tests.benchmarks.divergence [--dtype DTYPE]

transformers samples the replies. The engine is then made to write the same tokens, with its ordinary prefill
and decode steps.
"""

import argparse
import asyncio

import torch

from omnibus.protocol.frames import End
from omnibus_services.engine.runner.llm_engine import Prompt
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.llama.adapter import load
from tests.benchmarks.report import heading, report
from tests.benchmarks.thinker import Transformers, user
from tests.support.engines import record_logits
from tests.support.texts import EIGHT

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train goes 180 km in 2.5 hours. Work out its speed, step by step.",
    "Give me a recipe for lentil soup.",
    "Write an email that asks my landlord to repair the heating.",
    "What were the causes of the First World War?",
    "Plan three days in Lisbon for a family.",
    "How do vaccines work?",
    *(f"Write a story that begins: {text}" for text in EIGHT),
]
NEW_TOKENS = 125
TARGET = 0.01


def sample_references():
    """Return the prompts, the replies, and the logits from which each reply was drawn."""
    library = Transformers()
    inputs = library.encode([[user(question)] for question in QUESTIONS])
    torch.manual_seed(0)
    written = library.model.generate(
        **inputs,
        do_sample=True,
        top_k=0,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
    prompts = [tokens[mask].tolist() for tokens, mask in rows]
    return prompts, written.sequences[:, -NEW_TOKENS:].tolist(), torch.stack(written.logits, 1).cpu()


async def force_replies(engine, prompts, replies):
    """Return the engine's logits for each token of each reply."""
    latest, scheduler = record_logits(engine), Scheduler(cache_slots=engine.num_slots)

    def job(prompt, reply, rows):
        with engine.open_chat(Prompt(prompt), SamplingParams()) as chat:
            for token in reply:
                engine.restrict(chat, torch.arange(engine.vocab_size) == token)
                assert (yield from engine.next_token(chat)) == token
                rows.append(latest[chat.sequence.slot])
        yield End()

    async def force(prompt, reply):
        rows = []
        async for _ in scheduler.run(job(prompt, reply, rows)):
            pass
        return torch.stack(rows)

    return await asyncio.gather(*map(force, prompts, replies))


def main(flags):
    prompts, replies, expected = sample_references()
    engine = load(ModelSpec("smollm2", "smollm2", dtype=flags.dtype, enforce_eager=True)).engine
    divergences, agreements = [], []
    for ours, theirs in zip(asyncio.run(force_replies(engine, prompts, replies)), expected, strict=True):
        log_q, log_p = ours.double().log_softmax(1), theirs.double().log_softmax(1)
        divergences += (log_p.exp() * (log_p - log_q)).sum(1).tolist()
        agreements += (ours.argmax(1) == theirs.argmax(1)).tolist()
    count = len(divergences)
    mean = sum(divergences) / count
    heading("Peer", ("torch", "onnxruntime", "transformers"))
    report(f"Mean KL over {count:,} tokens", f"{mean:.2g}", "", "", f"at most {TARGET}", mean <= TARGET)
    report("The largest KL of one token", f"{max(divergences):.2g}", "", "", "", None)
    report("The same first choice", f"{sum(agreements) / count:.1%}", "", "", "", None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype")
    main(parser.parse_args())
