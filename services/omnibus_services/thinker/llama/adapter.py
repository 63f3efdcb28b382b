"""A chat model on the engine."""

import asyncio
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.decoders import DecodeStream

from omnibus.chat import ChatRequest
from omnibus.errors import SetupError, invalid_field, unsupported_field
from omnibus.frames import End, Usage
from omnibus_services.engine.budget import fitted
from omnibus_services.engine.decoder import Decoder
from omnibus_services.engine.devices import Placement, guarded, place
from omnibus_services.engine.generation import Engine, Prompt
from omnibus_services.engine.linear import linear
from omnibus_services.engine.sampling import Sampling
from omnibus_services.engine.weights import Weights, quieten
from omnibus_services.runtime.jobs import Job, run_alone
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames
from omnibus_services.spec import ModelSpec, loading
from omnibus_services.thinker.llama.files import Options, fetch
from omnibus_services.thinker.reading import CALL, THINK, Reader
from omnibus_services.thinker.template import ChatTemplate

CPU_SLOTS, GPU_SLOTS = 16, 64
_SETTINGS = {field.name for field in fields(Sampling)}


class ChatModel:
    def __init__(
        self, engine: Engine, tokenizer: Any, defaults: dict[str, Any], ends: set[int], max_tokens: int | None
    ) -> None:
        self.engine = engine
        self.max_jobs = engine.slots
        self._tokenizer = tokenizer.backend_tokenizer
        self._template = ChatTemplate(tokenizer)
        self._defaults = defaults
        self._ends = ends
        self._max_tokens = max_tokens or engine.context
        self._scheduler = Scheduler(room=engine.slots)
        self.capabilities = {"context": engine.context, "tools": self._template.has_tools}

    async def answer(self, request: ChatRequest) -> Frames:
        job = await asyncio.to_thread(self.job, request)
        return self._scheduler.run(guarded(job, "Try again when the worker is less busy."))

    def job(self, request: ChatRequest) -> Job:
        """Blocks, to check and tokenize the request."""
        request.refuse_constraints()
        if any(not 0 <= token < self.engine.vocabulary for token in map(int, request.logit_bias)):
            raise invalid_field("logit_bias", f"This model's tokens are 0 to {self.engine.vocabulary - 1}.")
        if request.tool_choice not in ("auto", "none"):
            raise unsupported_field("tool_choice", "A call cannot be forced. Set it to auto or none.")
        rendered = self._template.render(request)
        tokens = self._fitting_tokens(rendered)
        settings = request.model_dump(include=_SETTINGS, exclude_none=True)
        settings["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
        opens = [THINK] if self._template.has_reasoning else []
        opens += [CALL] if request.tools and request.tool_choice == "auto" else []
        inside = THINK if rendered.rstrip().endswith(THINK) else None
        reader = Reader(request.stop, opens, inside, one_call=not request.parallel_tool_calls)
        return self._write(request, Prompt(tokens), Sampling(**self._defaults | settings), reader)

    def _fitting_tokens(self, rendered: str) -> list[int]:
        """Tokenizing takes a hundred times a text's size in memory, so a huge one is judged by its start."""
        context = self.engine.context
        start = rendered[: max(32 * context, 2**20)]
        tokens = self._template.tokens(start)
        if len(tokens) >= context or start != rendered:
            count = len(tokens) if start == rendered else f"over {len(tokens)}"
            raise invalid_field(
                "messages",
                f"The prompt has {count} tokens, and the model's context is {context}, "
                "its answer included. Leave out earlier turns.",
            )
        return tokens

    def _write(self, request: ChatRequest, prompt: Prompt, sampling: Sampling, reader: Reader) -> Job:
        limit = min(request.max_tokens or self._max_tokens, self.engine.context - len(prompt.tokens))
        ends = set() if request.ignore_eos else self._ends
        letters, unsent, cut = DecodeStream(skip_special_tokens=True), [], False
        with self.engine.thread(prompt, sampling) as thread:
            while not reader.done:
                unsent.append(token := (yield from self.engine.next_token(thread)))
                cut = thread.written == limit and token not in ends
                written = "" if token in ends else letters.step(self._tokenizer, token) or ""
                frame = reader.read(written, last=cut or token in ends, cut=cut)
                if frame.text or frame.reasoning or frame.tool_calls or reader.done:
                    frame.token_ids, unsent = unsent, []
                    yield frame
        usage = Usage(
            input_tokens=len(prompt.tokens), output_tokens=thread.written, cached_tokens=thread.reused
        )
        yield End(finish_reason="length" if cut and not reader.stopped else "stop", usage=usage)


def load(spec: ModelSpec) -> ChatModel:
    quieten(transformers)
    options, folder = Options.model_validate(spec.options), fetch(spec)
    with loading(folder / "config.json", "a chat model"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        engine = _engine(folder, config, place(spec, gpu_dtype=torch.bfloat16), options)
        file = folder / "generation_config.json"
        generation = json.loads(file.read_bytes()) if file.exists() else {}
        defaults = {"temperature": 1.0} | {
            key: generation[key] for key in _SETTINGS if generation.get(key) is not None
        }
        defaults |= options.model_dump(include=_SETTINGS, exclude_none=True)
        ends = generation.get("eos_token_id", config.eos_token_id)
        ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        model = ChatModel(engine, tokenizer, defaults, ends, options.max_tokens)
    # This also leaves the template's own opening in the cache.
    run_alone(
        model.job(ChatRequest.checked({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}))
    )
    return model


def _engine(folder: Path, config: Any, placement: Placement, options: Options) -> Engine:
    if getattr(config, "quantization_config", None):
        raise SetupError(
            f"{folder} is quantized. Serve the plain checkpoint, or forward to a server that runs it."
        )
    weights = Weights(folder, placement)
    decoder = Decoder(config, weights)
    head = (
        linear(decoder.embed.rows, None, placement)
        if config.tie_word_embeddings
        else weights.linear("lm_head")
    )
    weights.check_all_taken("lm_head.weight", "rotary_emb.inv_freq")
    slots = options.max_batch or (CPU_SLOTS if placement.device.type == "cpu" else GPU_SLOTS)
    context = min(options.max_context or config.max_position_embeddings, config.max_position_embeddings)
    size = fitted(
        decoder.layout, placement, slots, context, options.cache_megabytes, shrink=not options.max_context
    )
    return Engine(decoder, head, placement, *size)
