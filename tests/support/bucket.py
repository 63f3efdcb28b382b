"""Inspects the JetStream bucket that stores the voices."""

from contextlib import suppress

from nats.js.errors import NotFoundError

from omnibus.protocol.requests.voices import VoiceInfo


def info(name):
    return VoiceInfo(
        name=name, consent="y", created_at=1, embedding_source="audio", mime_type="audio/wav", file_size=1
    )


async def values(broker, pattern=">", namespace="omnibus"):
    """Count the values under the keys, including replaced ones but not deletion markers."""
    stream, subjects, count, seq = f"KV_{namespace}-voices", f"$KV.{namespace}-voices.{pattern}", 0, 0
    with suppress(NotFoundError):
        while True:
            message = await broker.jetstream().get_msg(stream, seq + 1, subjects, next=True)
            count, seq = count + bool(message.data), message.seq
    return count
