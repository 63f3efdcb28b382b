"""Chooses the speech model for a request that names a voice and no model."""

from contextlib import suppress

from omnibus.marks import MARK
from omnibus.protocol.cards import Card
from omnibus.protocol.kinds import SPEECH
from omnibus.protocol.requests.speech import SpeechFields
from omnibus.protocol.subjects import model_token
from omnibus.ssml import SsmlReader
from omnibus.voice_bucket import StoreUnavailableError
from omnibus.voice_store import VoiceStore

_OPENING_CHARACTERS = 4096  # A gateway reads this much on its event loop.


def named_voice(request: SpeechFields) -> str | None:
    """Return the request's voice, or else the first that its text's opening names, with aliases applied."""
    name = request.voice
    if name is None and request.has_voice_marks:
        opening = request.input[:_OPENING_CHARACTERS]
        marks = MARK.finditer(SsmlReader().translate(opening) if request.ssml else opening)
        name = next(
            (mark["value"].strip() for mark in marks if (mark["kind"] or "").lower() == "voice"), None
        )
    target = request.voice_aliases.get(name.lower(), name) if name else None
    return target if isinstance(target, str | None) else target.voice


async def model_for_voice(voice: str, default: str, cards: list[Card], store: VoiceStore) -> str:
    """Return the model that has the voice, or can use an upload of that name.

    `default` comes first, and then the others in the order of `cards`. If none will do, this returns
    `default`, whose worker explains why.
    """
    own = [card for card in SPEECH.filter_cards(cards) if model_token(card.name) == model_token(default)]
    others = [card for card in SPEECH.filter_cards(cards) if model_token(card.name) != model_token(default)]
    if any(card.has_voice(voice) for card in own):
        return default
    if owner := next((card for card in others if card.has_voice(voice)), None):
        return owner.name
    # The store is read only if its answer could change the choice.
    taken = {form for card in own for form in card.upload_forms}
    if candidates := [card for card in others if card.upload_forms - taken]:
        with suppress(StoreUnavailableError):  # A broker without JetStream has no uploads.
            if (upload := await store.find(voice)) and upload.embedding_dim not in taken:
                return next((c.name for c in candidates if upload.embedding_dim in c.upload_forms), default)
    return default


def in_stack_order(cards: list[Card]) -> list[Card]:
    """Sort the cards as their stack lists its models. Those in no stack follow, by name."""
    return sorted(cards, key=lambda card: card.stack.place_of(card.name))
