"""Checks the voices of a stack's aliases and pipelines, which are known only once its models have loaded."""

import logging
from contextlib import suppress

from omnibus import Card, Client, OmnibusError
from omnibus.errors import SetupError, format_list
from omnibus.protocol.cards import missing_workers
from omnibus.protocol.requests.base import voice_name
from omnibus.protocol.requests.voices import fold_name
from omnibus.suggestions import closest_name, did_you_mean, is_typo
from omnibus.voice_store import VoiceStore
from omnibus_deploy.stack.config import Stack

log = logging.getLogger(__name__)


async def check_voice_names(stack: Stack, cards: list[Card], client: Client) -> None:
    """Raise if one names no voice. Only warn if it may name an upload, which needs a running stack."""
    named = {f"[aliases.voices] {alias}": voice for alias, voice in stack.aliases.voices.items()}
    named |= {f"[pipelines.{name}] voice": voice_name(each.voice) for name, each in stack.pipelines.items()}
    unknown = {
        where: voice
        for where, voice in named.items()
        if voice and not any(card.has_voice(voice) for card in cards)
    }
    if not unknown or missing_workers(stack.models, cards):  # A model that is down may have the voice.
        return
    voices, uploads = [voice for card in cards for voice in card.voices], []
    if takes_uploads := any(card.upload_forms for card in cards):
        with suppress(OmnibusError):  # A broker without JetStream has no uploads.
            uploads = [each.name for each in await VoiceStore(client.broker, client.namespace).manifests()]
    for where, voice in unknown.items():
        if fold_name(voice) in map(fold_name, uploads):
            continue
        problem = (
            f"{where}: {voice!r} is no voice of the stack, which has: "
            f"{format_list([*voices, *uploads]) or 'none'}."
            + did_you_mean(closest_name(voice, [*voices, *uploads]))
        )
        if not takes_uploads:
            raise SetupError(problem)
        if any(is_typo(voice, own) for own in voices):
            raise SetupError(f"{problem} If it is an upload, add the voice first.")
        log.warning("Warning: %s It fails until that voice is uploaded.", problem)
