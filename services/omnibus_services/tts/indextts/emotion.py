"""Makes IndexTTS's emotion from eight scores, and has the checkpoint's small Qwen score a text."""

import json
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity
from transformers import AutoConfig, AutoTokenizer

from omnibus_services.engine.kvcache.sizing import size_kv_cache
from omnibus_services.engine.layers.backbone import Backbone, take_head
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.llm_engine import RESERVED_TOKENS, LLMEngine, Prompt
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.jobs import Call, Until
from omnibus_services.spec import explain_load_errors

# These are in the order of the scores, each with the word that Qwen writes for it.
EMOTIONS = {"happy": "高兴", "angry": "愤怒", "sad": "悲伤", "afraid": "恐惧", "disgusted": "反感"}
EMOTIONS |= {"melancholic": "低落", "surprised": "惊讶", "calm": "自然"}
MAX_SCORE, MAX_TEXT_BYTES = 1.2, 768

_TASK = "文本情感分类"  # Qwen was tuned with this system prompt.
_CONTEXT, _CACHED_TOKENS = 1024, 4096
_MELANCHOLY = re.compile("低落|melanchol(y|ic)|depress(ion|ed)|gloomy", re.IGNORECASE)


class EmotionBank:
    """Each emotion has several examples: a speaker's embedding, and the emotion's vector in that voice."""

    def __init__(self, folder: Path, counts: Sequence[int]) -> None:
        self._speakers, self._vectors = (_read_rows(folder / f"feat{n}.pt", counts) for n in (1, 2))

    def mix(
        self, scores: Sequence[float], own: Tensor, speaker: Tensor, random: torch.Generator | None
    ) -> Tensor:
        """Take the nearest speaker's examples, or random ones. What the scores leave of 1 goes to `own`."""
        mixed = (1 - sum(scores)) * own
        for score, speakers, vectors in zip(scores, self._speakers, self._vectors, strict=True):
            if random:
                mixed += score * vectors[torch.randint(len(vectors), (), generator=random)]
            else:
                mixed += score * vectors[cosine_similarity(speaker, speakers).argmax()]
        return mixed


def _read_rows(path: Path, counts: Sequence[int]) -> Sequence[Tensor]:
    with explain_load_errors(path, "weights"):
        return torch.split(torch.load(path, "cpu", weights_only=True).detach().float(), list(counts))


class EmotionClassifier:
    def __init__(self, folder: Path, placement: Placement, slots: int) -> None:
        config, weights = (
            AutoConfig.from_pretrained(folder, trust_remote_code=False),
            Weights(folder, placement),
        )
        backbone, head = Backbone(config, weights), take_head(config, weights)
        weights.check_all_taken()
        size = size_kv_cache(placement, slots, _CONTEXT, _CACHED_TOKENS)
        self.engine = LLMEngine(backbone, linear(head, None, placement), placement, size)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        chat = [{"role": "system", "content": _TASK}, {"role": "user", "content": "{text}"}]
        self._template = str(
            tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        )
        self._encoder, self._decode = PromptTokenizer(tokenizer.backend_tokenizer.to_str()), tokenizer.decode
        self._ends = {tokenizer.eos_token_id}
        if (path := folder / "generation_config.json").is_file():
            with explain_load_errors(path, "JSON"):
                ends = json.loads(path.read_bytes()).get("eos_token_id")
            self._ends.update(ends if isinstance(ends, list) else [ends])

    def __call__(self, text: str) -> Generator[Call | Until, Any, list[float]]:
        """Score the start of a text, greedily."""
        text = text.encode()[:MAX_TEXT_BYTES].decode(errors="ignore")
        # Normalising its characters can make a text take more tokens than it has bytes.
        tokens = self._encoder.encode_template(self._template, text=text)[RESERVED_TOKENS - _CONTEXT :]
        reply: list[int] = []
        with self.engine.open_chat(Prompt(tokens), SamplingParams()) as chat:
            while len(reply) < RESERVED_TOKENS:
                if (token := (yield from self.engine.next_token(chat))) in self._ends:
                    break
                reply.append(token)
        return read_scores(str(self._decode(reply)), text)


def read_scores(reply: str, text: str) -> list[float]:
    """Qwen replies with a number for each emotion, in JSON that may be broken, or else names one emotion."""
    reply = reply.rpartition("</think>")[2].lower()
    numbers = dict(re.findall(r'(\w+)"?\s*:\s*(\d*\.?\d+)', reply))
    scores = {name: min(float(numbers.get(word, 0)), MAX_SCORE) for name, word in EMOTIONS.items()}
    if not numbers:
        scores = {name: float(name in reply or word in reply) for name, word in EMOTIONS.items()}
    if _MELANCHOLY.search(text):  # Qwen takes melancholy for sadness.
        scores["sad"], scores["melancholic"] = scores["melancholic"], scores["sad"]
    if not any(scores.values()):
        scores["calm"] = 1
    return list(scores.values())
