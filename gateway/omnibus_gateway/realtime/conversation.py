"""Keeps a session's items in order, and within limits."""

from omnibus import OmnibusError
from omnibus.errors import invalid_field, quote_text
from omnibus_gateway.realtime.items import Item, has_role, num_characters, num_file_bytes
from omnibus_gateway.realtime.outbox import Outbox, ProtocolError, new_id

MAX_ITEMS = 1000
MAX_CHARACTERS = 1_000_000
MAX_FILE_BYTES = 16 * 1024 * 1024
_KEPT_AT_LIMIT = 0.75
# A template adds about this many characters to a message, and this many bytes of audio weigh as much as one.
_CHARACTERS_PER_ITEM, _FILE_BYTES_PER_CHARACTER = 20, 500


def prompt_size(items: list[Item]) -> int:
    """Estimate the items' part of a prompt, in characters."""
    return sum(
        _CHARACTERS_PER_ITEM + num_characters(item) + num_file_bytes(item) // _FILE_BYTES_PER_CHARACTER
        for item in items
    )


def oldest_turns(items: list[Item], fraction_kept: float) -> list[Item]:
    """Return the fewest whole turns that leave about this much. The last turn and system messages stay."""
    excess, dropped, turn = (1 - fraction_kept) * prompt_size(items), list[Item](), list[Item]()
    for item in items:
        if has_role(item, "user") and turn:
            dropped += turn
            excess, turn = excess - prompt_size(turn), []
            if excess <= 0:
                break
        if not has_role(item, "system"):
            turn.append(item)
    return dropped


class Conversation:
    def __init__(self, outbox: Outbox) -> None:
        self.id = new_id("conv")
        self.items: list[Item] = []
        self._outbox = outbox

    def find(self, item_id: str, param: str = "item_id", code: str = "invalid_request") -> Item:
        for item in reversed(self.items):
            if item.id == item_id:
                return item
        raise ProtocolError(code, f"{param}: The conversation has no item {quote_text(item_id)}.", param)

    def previous_id(self, item: Item) -> str | None:
        index = self.items.index(item)
        return self.items[index - 1].id if index else None

    def insert(self, item: Item, previous_id: str | None, may_truncate: bool) -> None:
        """Put the user's or the client's item after another, or last. The caller announces it."""
        if any(other.id == item.id for other in self.items):
            raise invalid_field("item.id", "Another item has this id.")
        if previous_id in (None, "root"):
            index = 0 if previous_id else len(self.items)
        else:
            index = self.items.index(self.find(str(previous_id), "previous_item_id")) + 1
        items = [*self.items[:index], item, *self.items[index:]]
        dropped = _find_excess(items, item, may_truncate)
        self.items = items
        self.remove(dropped)

    def insert_answer(self, item: Item, known: set[Item]) -> None:
        """Put a response's item after those that it knows, and before any that have come meanwhile."""
        index = max((index + 1 for index, other in enumerate(self.items) if other in known), default=0)
        self.items.insert(index, item)

    def announce(self, item: Item, *stages: str) -> None:
        """Send `conversation.item.added` or `.done`, unless the item has been deleted meanwhile."""
        for stage in stages if item in self.items else ():
            self._outbox.send(
                f"conversation.item.{stage}", previous_item_id=self.previous_id(item), item=item.describe()
            )

    def remove(self, items: list[Item]) -> None:
        removed = set(items)
        for item in (item for item in self.items if item in removed):
            self._outbox.send("conversation.item.deleted", item_id=item.id)
        self.items = [item for item in self.items if item not in removed]


def _find_excess(items: list[Item], new: Item, may_truncate: bool) -> list[Item]:
    """Return the oldest turns, which must go for the new item to fit."""
    excess: list[Item] = []
    while not _fits(items):
        dropped = set(oldest_turns(items, _KEPT_AT_LIMIT) if may_truncate else ())
        if not dropped or new in dropped:
            raise OmnibusError(
                "too_large",
                f"item: A conversation holds {MAX_ITEMS:,} items, {MAX_CHARACTERS:,} characters and "
                f"{MAX_FILE_BYTES >> 20} MiB of audio and images. Delete items, or send a smaller one.",
                "item",
            )
        excess += dropped
        items = [item for item in items if item not in dropped]
    return excess


def _fits(items: list[Item]) -> bool:
    return (
        len(items) <= MAX_ITEMS
        and sum(map(num_characters, items)) <= MAX_CHARACTERS
        and sum(map(num_file_bytes, items)) <= MAX_FILE_BYTES
    )
