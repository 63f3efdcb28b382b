"""Holds what the pieces of one recording share."""

from collections import Counter
from functools import partial
from typing import Any

from omnibus.protocol.frames import End, Usage
from omnibus.transcripts import TranscriptionRequest
from omnibus_services.runtime.jobs import Job
from omnibus_services.text.languages import language_name
from omnibus_services.transcriber.whisper.decoding import WindowDecoder
from omnibus_services.transcriber.whisper.piece import Piece
from omnibus_services.transcriber.whisper.words import WordAligner
from omnibus_services.transcriber.window import Window

MAX_PROMPT_TOKENS = 223  # This is half of the context. A longer prompt keeps its end.


class WhisperTranscription:
    """`language` is None if it is to be detected."""

    def __init__(
        self,
        decoder: WindowDecoder,
        aligner: WordAligner,
        tokenizer: Any,
        request: TranscriptionRequest,
        language: str | None,
    ) -> None:
        prompt = aligner.text_tokens(f" {request.prompt}".rstrip())[-MAX_PROMPT_TOKENS:]
        self._new_piece = partial(Piece, decoder, aligner, tokenizer, request, prompt, language)
        self._language = language
        self._pieces: list[Piece] = []

    def transcribe(self, audio: Window) -> Job:
        self._pieces.append(piece := self._new_piece(tuple(self._pieces)))
        return piece.run(audio)

    def end(self, seconds: float) -> End:
        frames = sum((piece.frames_by_language for piece in self._pieces), Counter[str]())
        language = max(frames, key=frames.__getitem__, default=self._language)
        return End(
            usage=Usage(output_tokens=sum(piece.num_tokens for piece in self._pieces), audio_seconds=seconds),
            result={"language": language, "language_name": api_language_name(language)} if language else None,
        )


def api_language_name(code: str) -> str | None:
    """OpenAI's API names a language as Whisper's own table does."""
    name = "Myanmar" if code == "my" else language_name(code)
    return name and name.lower()
