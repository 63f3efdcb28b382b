"""Defines the kinds of model that a caller can ask for without naming one."""

import re
from dataclasses import dataclass

from omnibus.protocol.cards import Card, StackInfo


@dataclass(frozen=True)
class Kind:
    name: str  # Messages use this name, and it is the kind's key under a stack file's [defaults].
    stages: tuple[str, ...]  # If two models share a name, the one in the earlier stage answers.
    stack: str  # This shipped stack has a model of the kind.
    openai_names: str | None = None  # Names that match this pattern stand for the default model.

    def filter_cards(self, cards: list[Card]) -> list[Card]:
        """Return the cards of this kind, in the order of `stages`."""
        return [card for stage in self.stages for card in cards if card.stage == stage]

    def default_model(self, cards: list[Card], stack: StackInfo | None = None) -> str | None:
        """Return the model that a stack names as its default, which may be down, or else its first live one.

        The caller's own `stack` decides first. Then the oldest worker's does, so that a worker that joins
        from another stack changes nothing. Models that are in no stack go by name.
        """
        matching = self.filter_cards(cards)
        live = [card.name for card in matching if card.stage == matching[0].stage]
        oldest_first = sorted(cards, key=lambda card: card.started)
        for known in (stack or StackInfo(), *(card.stack for card in oldest_first)):
            first = next((name for name in known.models if name in live), None)
            if default := known.defaults.get(self.name) or first:
                return default
        return min(live, default=None)

    def is_openai_name(self, model: str) -> bool:
        return bool(self.openai_names and re.fullmatch(self.openai_names, model))

    @property
    def no_worker_message(self) -> str:
        stages = " or ".join(self.stages)
        return f"No {self.name} model (stage {stages}) has a worker. To run one: omnibus serve {self.stack}"


SPEECH = Kind("speech", ("tts",), "speech", r"tts-1.*|gpt-4o-mini-tts.*|gpt-realtime.*")
TRANSCRIPTION = Kind(
    "transcription", ("transcriber",), "default", r"whisper-1|gpt-.*transcribe.*|gpt-realtime-whisper.*"
)
CHAT = Kind("chat", ("pipeline", "thinker"), "default", r"gpt-.*|chatgpt-.*|o[1-9](-.*)?")
SOUND = Kind("sound", ("audio-diffusion",), "sound")
IMAGE = Kind("image", ("vision",), "image", r"(chat)?gpt-image-.*|dall-e-.*")
KINDS = (SPEECH, TRANSCRIPTION, CHAT, SOUND, IMAGE)
THINKER = Kind("chat", ("thinker",), "default")  # This leaves out the pipelines, which ask a thinker.
# The clients of these models commit their audio themselves, without turning the VAD off.
OPENAI_TRANSCRIBERS_WITHOUT_VAD = ("gpt-live-transcribe", "gpt-realtime-whisper")
