"""Serves a chat model on the LLM engine: renders and tokenizes the prompt, then streams the reply."""

import asyncio
import json
from collections.abc import Generator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream

from omnibus.errors import OmnibusError, invalid_field, unsupported_field
from omnibus.protocol.frames import End, Text, Usage
from omnibus.protocol.json_values import text_size
from omnibus.protocol.requests.chat import ChatRequest
from omnibus_services.engine.loading.device import guard_device
from omnibus_services.engine.runner.llm_engine import LLMEngine, Prompt
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.jobs import YIELD_SLOT, Job, run_inline
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames
from omnibus_services.runtime.workload import current_workload
from omnibus_services.thinker.options import ThinkerOptions
from omnibus_services.thinker.output_parser import THINK_TAG, TOOL_CALL_TAG, OutputParser
from omnibus_services.thinker.template import ChatTemplate, prompt_texts
from omnibus_services.thinker.token_router import TokenRouter

_CHEAP_PROMPT_BYTES, _PIECE_CHARACTERS = 64 * 1024, 8 * 1024
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}


class ChatModel:
    default_temperature = 1.0  # This applies if neither the checkpoint nor the operator sets a temperature.
    control_token_pattern: str | None = None  # See `ChatTemplate`.

    def __init__(
        self, folder: Path, config: Any, tokenizer: Any, engine: LLMEngine, options: ThinkerOptions
    ) -> None:
        self.engine = engine
        self.max_jobs = engine.num_slots
        self.template = ChatTemplate(tokenizer, self.control_token_pattern)
        self.capabilities = {"context": engine.context, "tools": self.template.has_tools}
        file = folder / "generation_config.json"
        generation_config = json.loads(file.read_bytes()) if file.exists() else {}
        self._defaults: dict[str, Any] = {"temperature": self.default_temperature}
        self._defaults |= {
            key: generation_config[key] for key in _SAMPLING_FIELDS if generation_config.get(key) is not None
        }
        self._defaults |= options.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        eos = generation_config.get("eos_token_id", config.eos_token_id)
        self.eos_token_ids = {tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])}
        self._tokenizer = tokenizer.backend_tokenizer
        self._max_tokens = options.max_tokens or engine.context
        self._scheduler = Scheduler(cache_slots=engine.num_slots)

    async def answer(self, request: ChatRequest) -> Frames:
        request.refuse_constraints()
        if any(not 0 <= token < self.engine.vocab_size for token in map(int, request.logit_bias)):
            raise invalid_field("logit_bias", f"This model's tokens are 0 to {self.engine.vocab_size - 1}.")
        if request.tool_choice not in ("auto", "none"):
            raise unsupported_field("tool_choice", "A call cannot be forced. Set it to auto or none.")
        job = await asyncio.to_thread(self._check_and_create_job, request)
        return self._scheduler.run(guard_device(job))

    def _check_and_create_job(self, request: ChatRequest) -> Job:
        self._refuse_huge(prompt_texts(request))  # Rendering would copy them several times.
        return self.create_job(request)

    def create_job(self, request: ChatRequest) -> Job:
        """Render and tokenize the request, and return its job. This blocks."""
        rendered = self.template.render(request)
        tags = [THINK_TAG] if self.template.has_reasoning else []
        tags += [TOOL_CALL_TAG] if request.tools and request.tool_choice == "auto" else []
        open_tag = THINK_TAG if rendered.rstrip().endswith(THINK_TAG) else None
        parser = OutputParser(request.stop, tags, open_tag, single_tool_call=not request.parallel_tool_calls)
        return self._reply(request, Prompt(self.tokenize_prompt(rendered)), parser)

    def warm_up(self) -> None:
        """Run one short request, which also puts the template's preamble in the prefix cache."""
        request = ChatRequest.parse({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2})
        run_inline(self.create_job(request))

    def tokenize_prompt(self, rendered: str) -> list[int]:
        """Tokenize a prompt, and refuse it if it does not fit the context."""
        self._refuse_huge([rendered])
        if len(tokens := self.template.tokenize(rendered)) >= self.engine.context:
            raise self.context_error(len(tokens))
        return tokens

    def _refuse_huge(self, texts: list[str]) -> None:
        """Refuse texts that are far over the context, having read as little of them as it takes.

        Tokenizing takes a hundred times a text's size in memory, so this counts a piece at a time.
        """
        context, tokens, characters = self.engine.context, 0, 0
        if text_size(texts) <= max(4 * context, _CHEAP_PROMPT_BYTES):
            return
        for text in texts:
            for start in range(0, len(text), _PIECE_CHARACTERS):
                piece = text[start : start + _PIECE_CHARACTERS]
                tokens, characters = tokens + len(self.template.tokenize(piece)), characters + len(piece)
                # The margin allows for tokens that were cut in two, and for text that a template leaves out.
                if tokens > 2 * context or characters > 32 * context:
                    raise self.context_error(f"over {min(tokens, context)}")

    def context_error(self, count: int | str) -> OmnibusError:
        return invalid_field(
            "messages",
            f"The prompt has {count} tokens, and the model's context is {self.engine.context}, "
            "its answer included. Leave out earlier turns.",
        )

    def generate_reply(
        self, request: ChatRequest, prompt: Prompt, parser: OutputParser, router: TokenRouter
    ) -> Generator[Any, Any, End]:
        """Yield the reply's frames, and return its `End`. Use it with `yield from` in a job."""
        sampling = request.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        sampling["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
        limit = min(request.max_tokens or self._max_tokens, self.engine.context - len(prompt.tokens))
        eos_token_ids = set() if request.ignore_eos else self.eos_token_ids
        detokenizer = DecodeStream(skip_special_tokens=router.skips_special_tokens)
        params = SamplingParams(**self._defaults | sampling)
        prompt = replace(prompt, conversation_id=request.conversation_id)
        output: list[int] = []
        frame, num_sent, num_cached, truncated = Text(text=""), 0, 0, False
        while not parser.done:
            if output:
                yield YIELD_SLOT
            with self.engine.open_chat(prompt, params, output) as chat:
                mask, preempted = None, False
                while not (parser.done or preempted):
                    if router.allowed_tokens is not mask:
                        self.engine.restrict(chat, mask := router.allowed_tokens)
                    output.append(token := (yield from self.engine.next_token(chat)))
                    num_cached = num_cached if len(output) > 1 else chat.sequence.num_cached_tokens
                    yield from router.route(token)
                    finished = token in eos_token_ids or router.done
                    truncated = not finished and len(output) + router.tokens_needed > limit
                    is_text = token not in eos_token_ids and router.is_text(token)
                    text = (detokenizer.step(self._tokenizer, token) or "") if is_text else ""
                    frame = _join(frame, parser.feed(text, last=truncated or finished, truncated=truncated))
                    if parser.done:
                        yield from router.finish()
                    is_due = len(output) - num_sent >= request.stream_interval
                    if parser.done or (is_due and (frame.text or frame.reasoning or frame.tool_calls)):
                        frame.token_ids, num_sent = output[num_sent:], len(output)
                        yield frame
                        frame = Text(text="")
                    is_paused = self._scheduler.needs_slot_of(current_workload.get())
                    preempted = is_paused or not self.engine.make_room(chat)
        usage = Usage(input_tokens=len(prompt.tokens), output_tokens=len(output), cached_tokens=num_cached)
        return End(finish_reason="length" if truncated and not parser.stopped else "stop", usage=usage)

    def _reply(self, request: ChatRequest, prompt: Prompt, parser: OutputParser) -> Job:
        yield (yield from self.generate_reply(request, prompt, parser, TokenRouter()))


def _join(first: Text, second: Text) -> Text:
    second.text = first.text + second.text
    if first.reasoning:
        second.reasoning = first.reasoning + (second.reasoning or "")
    if first.tool_calls:
        second.tool_calls = first.tool_calls + (second.tool_calls or [])
    return second
