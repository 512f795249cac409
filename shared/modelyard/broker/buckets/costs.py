"""Books what engines cost. A span is closed once, in the engine's row, and then copied to the rows of all who pay."""

import asyncio
import time

from modelyard.broker.buckets.bucket import Bucket
from modelyard.broker.buckets.engines import EngineRegistry
from modelyard.domain.engines.cost import Amount, Charge, Cost, Meter, Span
from modelyard.domain.engines.engine import Engine

INTERVAL = 10.0
"""Seconds after which a span is booked, even if nothing has changed."""
# Nobody read the meter for this long, and the engine is not running: the whole stack was down.
_GAP = 25.0


class Costs:
    def __init__(self, engines: EngineRegistry, by_submission: Bucket[Cost], by_engine: Bucket[Cost]) -> None:
        self._engines = engines
        self._by_submission = by_submission
        self._by_engine = by_engine

    async def book(self, engine: Engine, rate: Amount | None = None, *, is_running: bool) -> None:
        """Charges the time so far. From now on, the engine's present users pay `rate`, or else the rate as it was."""

        def advance(old: Engine) -> Engine:
            meter, now = old.meter or Meter(since=0, rate=Amount(), users=[]), time.time()
            new = Meter(since=max(now, meter.since), rate=meter.rate if rate is None else rate, users=old.user_ids)
            is_charged = meter.rate != Amount() and now > meter.since
            is_same = (meter.rate, meter.users) == (new.rate, new.users)
            if meter.charge or (is_same and not (is_charged and now >= meter.since + INTERVAL)):
                return old
            if is_charged and (is_running or now < meter.since + _GAP):
                new = new.model_copy(update={"charge": Charge(Span(meter.since, now, meter.rate), meter.users)})
            return old.with_(meter=new)

        # The first round may only finish a charge that another process has left half booked.
        for _ in range(2):
            if advance(engine) is not engine:
                engine = await self._engines.update(engine.engine_id, advance) or engine.with_(meter=None)
            if not (engine.meter and engine.meter.charge):
                return
            engine = await self._copy(engine, engine.meter.charge)

    async def _copy(self, engine: Engine, charge: Charge) -> Engine:
        part = charge.span._replace(rate=charge.span.rate.times(1 / len(charge.users)))
        await asyncio.gather(
            self._by_engine.change(engine.engine_id, lambda old: (old or Cost()).with_(charge.span)),
            *(self._by_submission.change(name, lambda old: (old or Cost()).with_(part)) for name in charge.users),
        )

        def settle(old: Engine) -> Engine:
            if old.meter and old.meter.charge == charge:
                return old.with_(meter=old.meter.model_copy(update={"charge": None}))
            return old

        return await self._engines.update(engine.engine_id, settle) or engine.with_(meter=None)
