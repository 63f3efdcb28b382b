"""Defines the names and metadata of uploaded voices, and the request schemas of the `voices` service."""

import re
import unicodedata
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat

from omnibus.errors import invalid_field
from omnibus.protocol.requests.base import UNBATCH_EMBEDDING, Request
from omnibus.visible_text import escape_hidden

MAX_SAMPLE_BYTES = 10 * 1024 * 1024
MAX_VOICES = 1000
MAX_NAME_CHARACTERS = 100

_BLEND_PART = re.compile(r"([^()+]++)(?:\(\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*\)\s*)?")


def fold_name(name: str) -> str:
    """Normalize a name, so that case, Unicode composition and outer spaces make no difference."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).lower())


def blend_parts(name: str) -> list[tuple[str, float]]:
    """Parse `af_heart(2)+af_bella(1)` into names and normalised weights. Bad syntax gives an empty list."""
    matches = [_BLEND_PART.fullmatch(part) for part in name.split("+")] if len(name) <= 1000 else [None]
    parts = [(match[1].strip(), float(match[2] or 1)) for match in matches if match]
    total = sum(weight for _, weight in parts)
    return [(part, weight / total) for part, weight in parts] if total and all(matches) else []


def _check_name(name: str) -> str:
    if fold_name(name) in ("", ".", "..", "default"):
        raise ValueError("A voice cannot be blank, or be called '.', '..' or 'default'.")
    if any(character in "/\\" or unicodedata.category(character) == "Cc" for character in name):
        raise ValueError("A name cannot hold a slash, a backslash or a control character.")
    return name.strip()


def check_name_is_visible(name: str) -> None:
    """A new voice needs such a name. A restored one keeps the name that it had."""
    if (shown := escape_hidden(name)) != name:
        raise invalid_field("name", f"'{shown}' holds an invisible or text-reversing character. Remove it.")
    if all(unicodedata.category(character)[0] in "MZ" for character in name):
        raise invalid_field("name", "A name needs a letter, a digit or a symbol.")


class VoiceInfo(BaseModel):
    """The metadata of an uploaded voice."""

    name: str
    consent: str
    created_at: int
    embedding_source: Literal["audio", "direct"]
    mime_type: str
    file_size: int
    embedding_dim: int | None = None
    ref_text: str | None = None
    speaker_description: str | None = None


class AddVoice(Request):
    """Store reference audio or an embedding under a name, replacing any upload of that name."""

    name: Annotated[str, Field(max_length=MAX_NAME_CHARACTERS), AfterValidator(_check_name)]
    consent: str = Field(min_length=1, max_length=1024, description="Your record of the speaker's consent.")
    audio_sample: bytes | None = Field(
        default=None, strict=True, description="An audio file of 1 to 30 s and at most 10 MiB."
    )
    speaker_embedding: Annotated[list[FiniteFloat] | None, UNBATCH_EMBEDDING] = Field(
        default=None, min_length=1, max_length=4096
    )
    ref_text: str | None = Field(default=None, max_length=4096, description="The transcript of the sample.")
    speaker_description: str | None = Field(default=None, max_length=1024)
    created_at: int | None = Field(
        default=None,
        ge=0,
        lt=2**63,
        description="This restores a backup: the voice keeps this date, and no live model checks it.",
    )


class NamedVoice(Request):
    """Get or remove an uploaded voice."""

    name: str = Field(max_length=MAX_NAME_CHARACTERS)


class ListVoices(Request):
    model: str | None = Field(
        default=None, description="List only this model's own voices beside the uploads."
    )
