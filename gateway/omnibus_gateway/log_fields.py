"""Gathers what a request's log line says of its first error: the code, the field and the model."""

import re
from contextvars import ContextVar
from dataclasses import dataclass, field

from omnibus.errors import OmnibusError, quote_text

_PLAIN = re.compile(r"[A-Za-z0-9_./:@+-]{1,80}")


@dataclass
class _Notes:
    model: str = ""
    error: dict[str, str] = field(default_factory=dict)


# A request's tasks and threads get copies of its context, so they share one object that they change.
_notes: ContextVar[_Notes | None] = ContextVar("log_notes", default=None)


def start_notes() -> dict[str, str]:
    """Begin a request. The returned fields stay empty until it has an error."""
    _notes.set(notes := _Notes())
    return notes.error


def note_model(name: object) -> None:
    if (notes := _notes.get()) and name and isinstance(name, str):
        notes.model = _as_log_value(name)


def note_error(error: OmnibusError) -> None:
    """Keep only the first, since a socket's later errors tend to follow from it."""
    if (notes := _notes.get()) and not notes.error:
        fields = {
            "code": error.code,
            "param": error.param and _as_log_value(error.param),
            "model": notes.model,
        }
        notes.error.update({key: value for key, value in fields.items() if value})


def _as_log_value(text: str) -> str:
    """Quote a caller's text unless it is a plain name, so that it cannot pass for another field or line."""
    return text if _PLAIN.fullmatch(text) else quote_text(text)
