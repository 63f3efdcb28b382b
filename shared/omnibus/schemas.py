"""Makes JSON Schemas of the wire's messages. `python -m omnibus.schemas docs/schemas` writes them."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from omnibus.protocol.cards import Card
from omnibus.protocol.frames import CONTROLS, REPLIES
from omnibus.protocol.requests.base import Envelope
from omnibus.protocol.requests.chat import ChatRequest
from omnibus.protocol.requests.decoders import AudioDecoderRequest, ImageDecoderRequest
from omnibus.protocol.requests.image import ImageRequest
from omnibus.protocol.requests.models import ModelRequest
from omnibus.protocol.requests.sound import SoundRequest
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.protocol.requests.turns import TurnsRequest
from omnibus.protocol.requests.voices import AddVoice, ListVoices, NamedVoice
from omnibus.transcripts import TranscriptionRequest


def _one_of(models: Iterable[type[BaseModel]]) -> dict[str, Any]:
    references, schema = models_json_schema([(model, "validation") for model in models])
    for definition in schema["$defs"].values():
        # These two fields have defaults for the sender's convenience, but are required on the wire.
        required = [key for key in ("type", "seq") if key in definition["properties"]]
        definition["required"] = required + definition.get("required", [])
    return {"oneOf": list(references.values()), **schema}


def schemas() -> dict[str, dict[str, Any]]:
    by_name = {
        "envelope": Envelope.model_json_schema(),
        "tts": SpeechRequest.model_json_schema(),
        "transcriber": TranscriptionRequest.model_json_schema(),
        "thinker-pipeline": ChatRequest.model_json_schema(),
        "audio-diffusion": SoundRequest.model_json_schema(),
        "vision": ImageRequest.model_json_schema(),
        "audio-decoder": AudioDecoderRequest.model_json_schema(),
        "image-decoder": ImageDecoderRequest.model_json_schema(),
        "turns": TurnsRequest.model_json_schema(),
        "voices-add": AddVoice.model_json_schema(),
        "voices-list": ListVoices.model_json_schema(),
        "voices-get-remove": NamedVoice.model_json_schema(),
        "models-load-unload": ModelRequest.model_json_schema(),
        "reply": _one_of(REPLIES.values()),
        "control": _one_of(CONTROLS.values()),
        "card": Card.model_json_schema(),
    }
    return {
        name: {"$schema": GenerateJsonSchema.schema_dialect, **schema} for name, schema in by_name.items()
    }


if __name__ == "__main__":
    for name, schema in schemas().items():
        Path(sys.argv[1], f"{name}.json").write_text(json.dumps(schema, indent=2) + "\n")
