"""Users who submit, resubmit, deactivate and tear down, and who try again when the gateway is away."""

import asyncio
import itertools
import random
import time
from contextlib import suppress

from modelyard import ModelyardError
from modelyard.domain.submissions.events import Adapter
from tests.chaos import repos

HI = {"chat_history": [{"sender": "user", "message": "hi"}]}
_PASSING = ("gateway_unreachable", "broker_unavailable", "disk_full")


class Traffic:
    def __init__(self, world, seed, patience):
        self._world, self._seed, self._patience = world, seed, patience
        self.accepted = {}
        """Each id that the gateway gave, with its repo."""
        self.stuck, self.kept, self.malformed, self.watched = [], [], [], set()
        self.started, self.wrong_replies, self.wakes = 0, set(), 0
        self._own_replies = {}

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

    async def visit_kept(self):
        """At about the idle timeout, so that chats meet engines that are awake, stopping, asleep and waking."""
        chance = random.Random(self._seed)
        while True:
            await asyncio.sleep(chance.uniform(4, 10))
            await asyncio.gather(*map(self.chat, self.kept))

    async def chat(self, name):
        """Faults may make it fail, but an answer always comes from the submission's own adapter."""
        with suppress(ModelyardError):
            record, reply = await self.call("record", name), await self.call("chat", name, HI)
            self.wakes += record["engine_state"] == "asleep"
            await self.note_reply(reply)

    async def note_reply(self, reply):
        name = reply["submission_id"]
        if name not in self._own_replies:
            events = {one["event"]: one["body"] for one in await self.call("events", name)}
            adapter = events["uploaded"].get("adapter")
            self._own_replies[name] = f"reply 1 of {Adapter(**adapter).name}" if adapter else "reply 1"
        own = self._own_replies[name]
        if reply["model_output"] != own:
            self.wrong_replies.add(f"{name} answered {reply['model_output']!r} in place of {own!r}")

    async def hand_over(self, chance):
        """An engine's last user leaves just as another joins."""

        async def submit():
            once = {"idempotency_key": f"handover {chance.random()}"}
            name = await self.call("submit", {"model_repo": repos.HANDED_OVER}, **once)
            self.accepted[name] = repos.HANDED_OVER
            return name

        async def leave(name):
            await asyncio.sleep(chance.uniform(0, 0.4))
            await self.call("teardown", name)

        name = await submit()
        for is_last in (False, False, True):
            if await self._until(name, lambda record: record["stage"] in ("serving", "stopped")) == "deployed":
                await self.chat(name)
            name, _ = await asyncio.gather(asyncio.sleep(0) if is_last else submit(), leave(name))
        return True

    async def _one(self, number, is_kept):
        chance, once = random.Random(f"{self._seed} {number}"), {"idempotency_key": f"try {number}"}
        repo = chance.choice(
            [*repos.GOOD, *repos.ADAPTERS] if chance.random() < 0.85 else [*repos.DOOMED, repos.TEMPLATE]
        )
        if is_kept:
            repo = repos.GOOD[0] if number == 1 else list(repos.ADAPTERS)[number]
        earlier = [name for name, its in self.accepted.items() if its == repo]
        if chance.random() < 0.25 and earlier:
            name = await self.call("resubmit", chance.choice(earlier), {"generation_params": {"top_k": number}}, **once)
        elif chance.random() < 0.05:
            repo = repos.PRIVATE
            name = await self.call("submit", {"model_repo": repo, "hf_auth_token": repos.TOKEN}, **once)
        else:
            asked = {"model_repo": repo, "quantization_mode": chance.choice(["fp8", "none"])}
            asked |= {"replicas": chance.choice([1, 1, 1, 2]), "dedicated": chance.random() < 0.1}
            name = await self.call("submit", asked, **once)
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
            await self.chat(name)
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
