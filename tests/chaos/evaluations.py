"""A team that evaluates the model in production again and again, each time on a dataset that it then removes."""

import asyncio
import itertools
import time
from collections import Counter

from modelyard import ModelyardError


class Team:
    def __init__(self, traffic, patience):
        self._traffic, self._patience = traffic, patience
        self.is_needed, self.outcomes, self.violations = True, Counter(), set()

    async def run(self):
        for number in itertools.takewhile(lambda _: self.is_needed, itertools.count()):
            turns = [[("user", f"hi {number} {row}"), ("assistant", "Hello.")] for row in range(2)]
            rows = [{"messages": [{"role": role, "content": text} for role, text in one]} for one in turns]
            await self._call("add_dataset", "chats", rows)
            name = (await self._call("evaluate", ["prod"], dataset="chats"))["evaluation_id"]
            self._check(await self._ended(name))
            await self._call("remove_dataset", "chats", done_if="not_found")
            await asyncio.sleep(2)

    def _check(self, evaluation):
        outcome = evaluation["error"]["code"] if evaluation["error"] else evaluation["status"]
        self.outcomes[outcome] += 1
        # The model may be replaced and torn down meanwhile.
        if outcome not in ("done", "model_unavailable"):
            self.violations.add(f"1: an evaluation is {outcome}: {evaluation['error'] or evaluation['progress']}")
        elif outcome == "done" and [one["examples"] for one in evaluation["result"]["models"].values()] != [2]:
            self.violations.add(f"3: an evaluation of two examples gave {evaluation['result']}")

    async def _ended(self, name):
        deadline = time.monotonic() + self._patience
        while not (evaluation := await self._call("evaluation", name))["ended"] and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
        return evaluation

    async def _call(self, *arguments, done_if=None, **options):
        """These calls also need the store, so they outlast its faults too."""
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return await self._traffic.call(*arguments, **options)
            except ModelyardError as error:
                if error.code == done_if:
                    return None
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.5)
