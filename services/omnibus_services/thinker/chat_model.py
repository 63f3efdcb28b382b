"""A chat model on the engine."""

import asyncio
import json
from collections.abc import Generator
from dataclasses import fields
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream
from torch import Tensor

from omnibus.errors import OmnibusError, SetupError, invalid_field, unsupported_field
from omnibus.protocol.frames import Codes, End, Usage
from omnibus.protocol.requests.chat import ChatRequest
from omnibus_services.engine.kvcache.sizing import size_kv_cache
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.device import guard_device
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.llm_engine import LLMEngine, Prompt
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.jobs import Job, run_inline
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames
from omnibus_services.thinker.options import ThinkerOptions
from omnibus_services.thinker.output_parser import CALL, THINK, OutputParser
from omnibus_services.thinker.template import ChatTemplate

CPU_SLOTS, GPU_SLOTS = 16, 64
_SETTINGS = {field.name for field in fields(SamplingParams)}


class Router:
    """Follows a reply's tokens. This one is for a model that writes nothing but text."""

    allowed: Tensor | None = None  # a mask for the next token
    needs = 1  # tokens at the least, to finish what it has begun
    done = False
    skips_special_tokens = True

    def is_text(self, token: int) -> bool:
        return True

    def route(self, token: int) -> list[Codes]:
        return []

    def finish(self) -> list[Codes]:
        return []


class ChatModel:
    temperature = 1.0  # where neither the checkpoint nor the operator has one
    control: str | None = None  # as `ChatTemplate` takes it

    def __init__(
        self, folder: Path, config: Any, tokenizer: Any, engine: LLMEngine, options: ThinkerOptions
    ) -> None:
        self.engine = engine
        self.max_jobs = engine.num_slots
        self.template = ChatTemplate(tokenizer, self.control)
        self.capabilities = {"context": engine.context, "tools": self.template.has_tools}
        file = folder / "generation_config.json"
        generation = json.loads(file.read_bytes()) if file.exists() else {}
        self._defaults: dict[str, Any] = {"temperature": self.temperature}
        self._defaults |= {key: generation[key] for key in _SETTINGS if generation.get(key) is not None}
        self._defaults |= options.model_dump(include=_SETTINGS, exclude_none=True)
        ends = generation.get("eos_token_id", config.eos_token_id)
        self.ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._tokenizer = tokenizer.backend_tokenizer
        self._max_tokens = options.max_tokens or engine.context
        self._scheduler = Scheduler(room=engine.num_slots)

    async def answer(self, request: ChatRequest) -> Frames:
        request.refuse_constraints()
        if any(not 0 <= token < self.engine.vocab_size for token in map(int, request.logit_bias)):
            raise invalid_field("logit_bias", f"This model's tokens are 0 to {self.engine.vocab_size - 1}.")
        if request.tool_choice not in ("auto", "none"):
            raise unsupported_field("tool_choice", "A call cannot be forced. Set it to auto or none.")
        job = await asyncio.to_thread(self.job, request)
        return self._scheduler.run(guard_device(job, "Try again when the worker is less busy."))

    def job(self, request: ChatRequest) -> Job:
        """Blocks, to tokenize the request."""
        rendered = self.template.render(request)
        opens = [THINK] if self.template.has_reasoning else []
        opens += [CALL] if request.tools and request.tool_choice == "auto" else []
        inside = THINK if rendered.rstrip().endswith(THINK) else None
        reader = OutputParser(request.stop, opens, inside, one_call=not request.parallel_tool_calls)
        return self._answer(request, Prompt(self.fitting_tokens(rendered)), reader)

    def warm_up(self) -> None:
        """This also leaves the template's own opening in the cache."""
        request = ChatRequest.parse({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2})
        run_inline(self.job(request))

    def fitting_tokens(self, rendered: str) -> list[int]:
        """Tokenizing takes a hundred times a text's size in memory, so a huge one is judged by its start."""
        start = rendered[: max(32 * self.engine.context, 2**20)]
        tokens = self.template.tokens(start)
        if len(tokens) >= self.engine.context or start != rendered:
            raise self.too_long(len(tokens) if start == rendered else f"over {len(tokens)}")
        return tokens

    def too_long(self, count: int | str) -> OmnibusError:
        return invalid_field(
            "messages",
            f"The prompt has {count} tokens, and the model's context is {self.engine.context}, "
            "its answer included. Leave out earlier turns.",
        )

    def write(
        self, request: ChatRequest, prompt: Prompt, reader: OutputParser, router: Router
    ) -> Generator[Any, Any, End]:
        """For `yield from` in a job."""
        settings = request.model_dump(include=_SETTINGS, exclude_none=True)
        settings["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
        limit = min(request.max_tokens or self._max_tokens, self.engine.context - len(prompt.tokens))
        ends = set() if request.ignore_eos else self.ends
        letters, unsent, cut, mask = (
            DecodeStream(skip_special_tokens=router.skips_special_tokens),
            [],
            False,
            None,
        )
        with self.engine.open_sequence(prompt, SamplingParams(**self._defaults | settings)) as sequence:
            while not reader.done:
                if router.allowed is not mask:
                    self.engine.restrict(sequence, mask := router.allowed)
                unsent.append(token := (yield from self.engine.next_token(sequence)))
                yield from router.route(token)
                over = token in ends or router.done
                cut = not over and sequence.num_output_tokens + router.needs > limit
                is_text = token not in ends and router.is_text(token)
                written = (letters.step(self._tokenizer, token) or "") if is_text else ""
                frame = reader.read(written, last=cut or over, cut=cut)
                if reader.done:
                    yield from router.finish()
                if frame.text or frame.reasoning or frame.tool_calls or reader.done:
                    frame.token_ids, unsent = unsent, []
                    yield frame
        usage = Usage(
            input_tokens=len(prompt.tokens),
            output_tokens=sequence.num_output_tokens,
            cached_tokens=sequence.num_cached_tokens,
        )
        return End(finish_reason="length" if cut and not reader.stopped else "stop", usage=usage)

    def _answer(self, request: ChatRequest, prompt: Prompt, reader: OutputParser) -> Job:
        yield (yield from self.write(request, prompt, reader, Router()))


def engine_of(config: Any, weights: Weights, options: ThinkerOptions, prefix: str = "") -> LLMEngine:
    """Build it last, since its cache takes a share of the memory that is left."""
    if getattr(config, "quantization_config", None):
        raise SetupError(
            "The checkpoint is quantized. Serve the plain one, or forward to a server that runs it."
        )
    placement, decoder = weights.placement, Backbone(config, weights, f"{prefix}model")
    tied = config.tie_word_embeddings
    head = linear(decoder.embed.rows, None, placement) if tied else weights.linear(f"{prefix}lm_head")
    weights.check_all_taken("lm_head.weight", "rotary_emb.inv_freq")
    slots = options.max_batch or (CPU_SLOTS if placement.device.type == "cpu" else GPU_SLOTS)
    context = min(options.max_context or config.max_position_embeddings, config.max_position_embeddings)
    size = size_kv_cache(
        decoder.config, placement, slots, context, options.cache_megabytes, shrink=not options.max_context
    )
    return LLMEngine(decoder, head, placement, *size)
