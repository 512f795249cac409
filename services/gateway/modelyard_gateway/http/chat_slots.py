"""The limit on chats in flight. One model or key may use all slots, but only while nobody else needs a share."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from modelyard.system.cancellation import Interruptible
from modelyard_gateway.http.errors import Refusal


class Slot(Interruptible):
    def __init__(self, key: str, model: str) -> None:
        super().__init__()
        self.key = key
        self.model = model


class ChatSlots:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: dict[Slot, None] = {}
        """The oldest first."""

    def __len__(self) -> int:
        return len(self._held)

    @contextmanager
    def take(self, key: str, model: str) -> Iterator[Slot]:
        slot = Slot(key, model)
        if len(self._held) >= self._limit:
            self._make_room_for(slot)
        self._held[slot] = None
        try:
            yield slot
        finally:
            self._held.pop(slot, None)

    def _make_room_for(self, newcomer: Slot) -> None:
        """Ends the newest chat of whoever holds the most, if they would still hold more than the newcomer."""
        keys, models = Counter(slot.key for slot in self._held), Counter(slot.model for slot in self._held)
        heaviest = max(reversed(self._held), key=lambda slot: keys[slot.key] + models[slot.model])
        keys[heaviest.key] -= 1
        models[heaviest.model] -= 1
        if keys[heaviest.key] + models[heaviest.model] <= keys[newcomer.key] + models[newcomer.model]:
            raise Refusal("too_many_chats", f"This gateway has {len(self)} chats in flight.", "Try again shortly.")
        del self._held[heaviest]
        message = "This gateway is full, and this key or model had more than its share of the chats."
        heaviest.interrupt(Refusal("too_many_chats", message, "Try again shortly."))
