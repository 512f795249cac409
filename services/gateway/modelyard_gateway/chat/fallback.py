"""Keeps ready what chats need, so that they go on while NATS or the store is unavailable."""

from contextlib import suppress

from modelyard.errors import ModelyardError
from modelyard.inference.last_known import Name
from modelyard_gateway.context import Context


class Fallback:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._keys: dict[Name, object] = {}
        self._keys_version: object = None

    async def refresh_routes(self) -> None:
        context, routing = self._context, self._context.models.routing
        await context.projection.catch_up()
        if (version := await context.buckets.keys.version()) != self._keys_version:
            self._keys = {("key", key_id): row for key_id, row in (await context.buckets.keys.rows()).items()}
            self._keys_version = version
        routing.last_known.replace(self._keys | await routing.all_routes(context.projection.live()))
        context.knows_routes = True

    async def load_tokenizers(self) -> None:
        """Those of aliased models. Any other is loaded at its first chat."""
        context = self._context
        for state in map(context.projection.state, set((await context.buckets.aliases.targets()).values())):
            if state.takes_requests and not context.models.has_tokenizer(state):
                with suppress(ModelyardError):
                    await context.models.vocabulary(state)
