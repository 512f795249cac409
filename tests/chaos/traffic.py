"""Users who submit, resubmit, deactivate and tear down, and who try again when the gateway is away."""

import asyncio
import itertools
import random
import time

from modelyard import ModelyardError
from tests.chaos import repos

_PASSING = ("gateway_unreachable", "broker_unavailable", "disk_full")


class Traffic:
    def __init__(self, world, seed, patience):
        self._world, self._seed, self._patience = world, seed, patience
        self.accepted = {}
        """Each id that the gateway gave, with its repo."""
        self.stuck, self.kept, self.malformed, self.watched = [], [], [], set()
        self.started = 0

    async def call(self, method, *arguments, **options):
        deadline = time.monotonic() + self._patience
        for client in itertools.cycle(random.sample(self._world.clients, len(self._world.clients))):
            try:
                return await asyncio.to_thread(getattr(client, method), *arguments, **options)
            except ModelyardError as error:
                if error.code not in _PASSING or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.3)
        return None

    async def run(self, count, users, kept):
        """The first `kept` are left serving throughout. It goes on beyond `count` while `self.is_needed`."""
        self.is_needed = True

        async def user():
            while (self.started < count or self.is_needed) and not self.stuck:
                self.started += 1
                await self._one(self.started, is_kept=self.started <= kept)

        await asyncio.gather(*(user() for _ in range(users)))

    async def _one(self, number, is_kept):
        chance, once = random.Random(f"{self._seed} {number}"), {"idempotency_key": f"try {number}"}
        repo = chance.choice(repos.GOOD if is_kept or chance.random() < 0.85 else [*repos.DOOMED, repos.TEMPLATE])
        earlier = [name for name, its in self.accepted.items() if its == repo]
        if chance.random() < 0.25 and earlier:
            name = await self.call("resubmit", chance.choice(earlier), {"generation_params": {"top_k": number}}, **once)
        elif chance.random() < 0.05:
            repo = repos.PRIVATE
            name = await self.call("submit", {"model_repo": repo, "hf_auth_token": repos.TOKEN}, **once)
        else:
            asked = {"model_repo": repo, "quantization_mode": chance.choice(["fp8", "none"])}
            name = await self.call("submit", asked | {"replicas": chance.choice([1, 1, 1, 2])}, **once)
        assert name not in self.accepted, f"{name} was given twice"
        self.accepted[name] = repo
        self.watched.add(name)
        fate = "keep" if is_kept else chance.choices(["interrupt", "teardown", "deactivate"], [3, 5, 2])[0]
        if fate == "interrupt":
            await asyncio.sleep(chance.uniform(0, 3))
        elif (
            status := await self._until(name, lambda record: record["stage"] in ("serving", "stopped"))
        ) != "deployed":
            # Half of the failed are never torn down, and have to be cleaned up all the same.
            if status is None or chance.random() < 0.5:
                return self.watched.discard(name)
        elif fate == "keep":
            return self.kept.append(name)
        else:
            await asyncio.sleep(chance.uniform(0, 1))
        await self.call("deactivate" if fate == "deactivate" else "teardown", name)
        if fate != "deactivate":
            await self._until(name, lambda record: record["status"] == "torndown")
        return self.watched.discard(name)

    async def _until(self, name, is_there):
        deadline = time.monotonic() + self._patience
        while not is_there(record := await self.call("record", name)):
            if time.monotonic() > deadline:
                self.stuck.append(f"{name} is {record['stage']} after {self._patience} s: {record['progress']}")
                return None
            await asyncio.sleep(0.7)
        return record["status"]
