"""The kinds of model that a caller can ask for without naming one."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str  # in messages, and as its key under a stack file's [defaults]
    stage: str
    stack: str  # a shipped stack that has a model of this kind
    openai_names: str | None = None  # a pattern for the names that stand for the default model

    def is_openai_name(self, model: str) -> bool:
        return bool(self.openai_names and re.fullmatch(self.openai_names, model))

    @property
    def none_running(self) -> str:
        return (
            f"No {self.name} model (stage {self.stage}) has a worker. To run one: omnibus serve {self.stack}"
        )


SPEECH = Kind("speech", "tts", "default", r"tts-1.*|gpt-4o-mini-tts.*|gpt-realtime.*")
SOUND = Kind("sound", "audio-diffusion", "sound")
IMAGE = Kind("image", "vision", "image", r"gpt-image-.*|dall-e-.*")
KINDS = (SPEECH, SOUND, IMAGE)
