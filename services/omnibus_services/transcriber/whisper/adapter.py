"""Loads Whisper, and starts its jobs."""

from typing import Any

import torch

from omnibus.errors import format_list, quote_text, unsupported_field
from omnibus.transcripts import TranscriptionRequest
from omnibus_services.engine.loading.device import choose_placement
from omnibus_services.runtime.jobs import Job
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import language_code
from omnibus_services.transcriber.chunker import AudioChunker
from omnibus_services.transcriber.whisper.config import open_weights, read_configs
from omnibus_services.transcriber.whisper.decoding import WindowDecoder
from omnibus_services.transcriber.whisper.files import Options, fetch
from omnibus_services.transcriber.whisper.forced_alignment import force_align
from omnibus_services.transcriber.whisper.tokenizer import load_tokenizer
from omnibus_services.transcriber.whisper.transcription import WhisperTranscription
from omnibus_services.transcriber.whisper.words import WordAligner


class WhisperAdapter:
    def __init__(self, decoder: WindowDecoder, tokenizer: Any, max_jobs: int) -> None:
        self.max_jobs, self.cache_slots = max_jobs, decoder.job_slots
        self._decoder = decoder
        self._tokenizer = tokenizer
        self._aligner = WordAligner(decoder, self._tokenizer)
        self.capabilities: dict[str, Any] = {
            "languages": list(decoder.vocabulary.languages or ["en"]),
            "word_timestamps": bool(decoder.alignment_heads),
        }

    def check(self, request: TranscriptionRequest) -> None:
        languages = self.capabilities["languages"]
        if _whisper_language(request.language) not in (None, *languages):
            problem = (
                f"This model knows {format_list(languages, 100)}, not {quote_text(request.language or '')}."
            )
            raise unsupported_field("language", problem)
        if "word" in request.timestamp_granularities and not self._decoder.alignment_heads:
            problem = "This checkpoint names no alignment heads, so it cannot time words. Ask for `segment`."
            raise unsupported_field("timestamp_granularities", problem)
        if request.words and not self._decoder.alignment_heads:
            raise unsupported_field(
                "words", "This checkpoint names no alignment heads, so it cannot time words."
            )

    def start(self, request: TranscriptionRequest) -> WhisperTranscription:
        language = _whisper_language(request.language)
        return WhisperTranscription(self._decoder, self._aligner, self._tokenizer, request, language)

    def align(self, words: list[str], language: str | None, chunker: AudioChunker) -> Job:
        return force_align(self._decoder, self._aligner, chunker, words, _whisper_language(language))


def _whisper_language(language: str | None) -> str | None:
    """Return Whisper's code for a language. It is the ISO code, except for Javanese."""
    code = language_code(language)
    return "jw" if code == "jv" else code


def load(spec: ModelSpec) -> WhisperAdapter:
    max_batch = Options.model_validate(spec.options).max_batch
    placement, folder = choose_placement(spec, gpu_dtype=torch.float16), fetch(spec)
    config, generation = read_configs(folder)
    # With a spare slot, a short recording need not wait for the end of a long one's window.
    decoder = WindowDecoder(open_weights(folder, placement, config), config, generation, max_batch + 1)
    decoder.warm_up()
    return WhisperAdapter(decoder, load_tokenizer(folder), max_batch)
