"""Lists each route's section of the page, and its examples.

They name no model of any one stack, so each succeeds wherever a model of its kind runs. They are in an order
in which they can be sent: a voice is uploaded before it is deleted.
"""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from omnibus.formats import FORMATS
from omnibus.images import IMAGE_FORMATS
from omnibus.protocol.requests.voices import AddVoice
from omnibus_gateway.routes.transcriptions import TranscriptionForm


@dataclass(frozen=True)
class Usage:
    section: str
    note: str = ""
    bodies: dict[str, dict[str, Any]] = field(default_factory=dict)  # The keys are their titles.
    values: dict[str, str] = field(default_factory=dict)  # These fill in the path, or the form.
    form: type[BaseModel] | None = None  # A route that reads its own form has no signature that tells this.
    hidden_fields: tuple[str, ...] = ()  # The form's model has these for callers over NATS.


_HELLO = {"input": "Hello from Omnibus."}
_QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 24}
_BUS = {"prompt": "A red bus"}
_VOICE = "example-voice"
_CHOOSE_RECORDING = "Choose a recording as `file`."
_NEEDS_MANAGER = "This needs `omnibus serve`, or workers that were started with `--managed`."
_SPEECH_MODEL = {"The default speech model": {"model": "tts-1"}}
_FIRST_MODEL = {"The stack's first model": {"stage_ids": [0]}}

USAGES = {
    "POST /v1/audio/speech": Usage(
        "Speech",
        bodies={
            **{f"As {name}": _HELLO | {"response_format": name} for name in FORMATS},
            "With OpenAI's names": _HELLO | {"model": "tts-1", "voice": "alloy", "speed": 1.2},
            "As server-sent events": _HELLO | {"stream_format": "sse"},
        },
    ),
    "POST /v1/audio/speech/batch": Usage(
        "Speech", bodies={"Two texts": {"items": [{"input": "One."}, {"input": "Two.", "speed": 1.5}]}}
    ),
    "POST /dev/captioned_speech": Usage("Speech", bodies={"As one object": _HELLO | {"stream": False}}),
    "POST /v1/audio/transcriptions": Usage("Transcription", _CHOOSE_RECORDING, form=TranscriptionForm),
    "POST /v1/audio/translations": Usage("Transcription", _CHOOSE_RECORDING, form=TranscriptionForm),
    "POST /v1/chat/completions": Usage(
        "Chat",
        "A spoken answer needs a pipeline or an omni model.",
        {
            "A question": _QUESTION,
            "A streamed answer": _QUESTION | {"stream": True},
            "A spoken answer": _QUESTION | {"modalities": ["text", "audio"], "audio": {"format": "mp3"}},
        },
    ),
    "POST /v1/realtime/client_secrets": Usage(
        "Chat", bodies={"For ten minutes": {"expires_after": {"anchor": "created_at", "seconds": 600}}}
    ),
    "POST /v1/audio/generate": Usage(
        "Sounds and images",
        "This needs a sound model, as in `omnibus serve sound`.",
        {"As wav": {"input": "A dog barking", "audio_length": 3, "response_format": "wav"}},
    ),
    "POST /v1/images/generations": Usage(
        "Sounds and images",
        "This needs an image model, as in `omnibus serve image`.",
        {
            **{
                f"As {name}": _BUS | {"response_format": "file", "output_format": name}
                for name in IMAGE_FORMATS
            },
            "In base64, as OpenAI's clients ask": _BUS,
        },
    ),
    "GET /v1/audio/voices": Usage("Voices"),
    "POST /v1/audio/voices": Usage(
        "Voices",
        "Choose a recording as `audio_sample`. It replaces any upload of the same name.",
        values={"name": _VOICE, "consent": "This is my own voice."},
        form=AddVoice,
        hidden_fields=("created_at",),
    ),
    "DELETE /v1/audio/voices/{name}": Usage(
        "Voices", "This example deletes the voice that the one above uploads.", values={"name": _VOICE}
    ),
    "GET /v1/models": Usage("Models"),
    "GET /v1/models/{model}": Usage("Models", values={"model": "tts-1"}),
    "GET /v1/audio/models": Usage("Models"),
    "GET /v1/stack/models": Usage("Models on demand"),
    "POST /v1/stack/unload": Usage("Models on demand", _NEEDS_MANAGER, _SPEECH_MODEL),
    "POST /v1/stack/load": Usage("Models on demand", _NEEDS_MANAGER, _SPEECH_MODEL),
    "POST /v1/stack/reload": Usage("Models on demand", _NEEDS_MANAGER),
    "POST /v1/omni/sleep": Usage("Models on demand", _NEEDS_MANAGER, _FIRST_MODEL),
    "POST /v1/omni/wakeup": Usage("Models on demand", _NEEDS_MANAGER, _FIRST_MODEL),
    "GET /v1/workers": Usage("Operations"),
    "GET /health": Usage("Operations"),
    "HEAD /health": Usage("Operations"),
    "GET /metrics": Usage("Operations"),
}
