"""The Omnibus wire protocol and its asyncio client."""

from omnibus.cards import Card
from omnibus.chat import ChatRequest
from omnibus.client import Client
from omnibus.errors import OmnibusError
from omnibus.frames import Audio, Codes, End, Frame, Image, Progress, Text, Usage
from omnibus.requests import ImageRequest, SoundRequest, SpeechRequest
from omnibus.stream import Stream
from omnibus.transcripts import TranscriptionRequest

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
    "Usage",
]
