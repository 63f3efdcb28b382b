"""Implements the Omnibus wire protocol and its asyncio client."""

from omnibus.client import Client
from omnibus.errors import OmnibusError
from omnibus.protocol.cards import Card
from omnibus.protocol.frames import Audio, Codes, End, Frame, Image, Progress, Text, Turn, Usage
from omnibus.protocol.requests.chat import ChatRequest
from omnibus.protocol.requests.image import ImageRequest
from omnibus.protocol.requests.sound import SoundRequest
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.transcripts import TranscriptionRequest
from omnibus.transport.stream import Stream

__all__ = [
    "Audio",
    "Card",
    "ChatRequest",
    "Client",
    "Codes",
    "End",
    "Frame",
    "Image",
    "ImageRequest",
    "OmnibusError",
    "Progress",
    "SoundRequest",
    "SpeechRequest",
    "Stream",
    "Text",
    "TranscriptionRequest",
    "Turn",
    "Usage",
]
