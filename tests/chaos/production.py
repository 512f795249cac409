"""A model with two replicas behind the alias `prod`, steady chats with it, and what can befall it."""

import asyncio
import itertools
import os
import signal
import time
from collections import Counter
from contextlib import suppress

from modelyard import Client, ModelyardError
from modelyard.broker.connection import BrokerError
from tests.chaos import repos
from tests.support.buckets import Buckets
from tests.support.waiting import eventually

_USERS = 3


class Production:
    def __init__(self, world, traffic, patience):
        self._world, self._traffic, self._patience = world, traffic, patience
        self._numbers, self._engines, self._replies = itertools.count(), {}, {}
        self.names, self.failures, self.answered, self.slowest = [], Counter(), 0, 0

    @property
    def _engine(self):
        return self._engines[self.names[-1]]

    async def open(self):
        self._secret = (await self._traffic.call("create_key", "site", "app"))["key"]
        await self._promote()

    async def chat(self):
        await asyncio.gather(*(self._user(number) for number in range(_USERS)))

    async def close(self):
        for reply in self._replies.values():
            await self._traffic.note_reply(reply)
        # Or the previous holder's artifact would be kept.
        with suppress(ModelyardError):
            await self._traffic.call("remove_alias", "prod")
        for name in self.names:
            await self._traffic.call("teardown", name)

    async def kill(self, chance):
        return await self._signal(chance, signal.SIGKILL)

    async def hang(self, chance):
        return await self._signal(chance, signal.SIGSTOP)

    async def scale(self, _):
        for replicas in (1, 2):
            await self._traffic.call("scale", self.names[-1], replicas)
            await self._until_it_has(replicas)
        return True

    async def replace(self, _):
        await self._promote()
        return True

    async def roll_back(self, chance):
        if len(self.names) == 1:
            await self.replace(chance)
        replaced, previous = self.names[-1], self.names[-2]
        # With the previous holder gone, a call that has to be repeated cannot move the alias twice.
        await self._until(previous, lambda record: record["status"] == "torndown")
        await self._take_over((await self._traffic.call("rollback", "prod", wait=False))["submission_id"], previous)
        if self._engines[replaced] != self._engine:
            await self._until_idle(self._engines[replaced])
        await self._traffic.call("teardown", replaced)
        return True

    async def _user(self, number):
        clients = [Client(client.url, self._secret) for client in self._world.clients]
        for turn in itertools.count(number):
            chat = {"chat_history": [{"sender": "user", "message": f"hi {turn}"}]}
            started = time.monotonic()
            for client in itertools.islice(itertools.cycle(clients), turn % len(clients), None):
                try:
                    reply = await asyncio.to_thread(client.chat, "prod", chat)
                    self._replies[reply["submission_id"], reply["model_output"]] = reply
                    self.answered += 1
                except ModelyardError as error:
                    # As a load balancer would, it goes to the other gateway when one has been killed.
                    if error.code == "gateway_unreachable":
                        await asyncio.sleep(0.1)
                        continue
                    self.failures[f"{error.code} at {time.strftime('%H:%M:%S')}: {error.message}"] += 1
                break
            self.slowest = max(self.slowest, time.monotonic() - started)
            await asyncio.sleep(0.25)

    async def _promote(self):
        asked = {
            "model_repo": repos.PRODUCTION[len(self.names) % len(repos.PRODUCTION)],
            "replicas": 2,
            "alias": "prod",
            "replace": True,
        }
        name = await self._traffic.call("submit", asked, idempotency_key=f"production {next(self._numbers)}")
        await self._take_over(name, repo=asked["model_repo"])

    async def _take_over(self, name, previous=None, repo=None):
        self._traffic.accepted[name] = repo or self._traffic.accepted[previous]
        await self._until(name, lambda record: record["aliases"])
        self._engines[name] = (await self._traffic.call("record", name))["engine_id"]
        self._world.orders.give(self._engines[name], "takes", "0.2")
        self.names.append(name)
        await self._until_it_has(2)

    async def _until_idle(self, name):
        """A teardown by hand does not wait for chats, so the operator does."""
        while True:
            before = self._world.orders.chats_by_pid(name)
            await asyncio.sleep(3)
            if before == self._world.orders.chats_by_pid(name):
                return

    async def _signal(self, chance, number):
        victim = chance.choice(self._world.orders.running(self._engine))
        # In the middle of a chat.
        before = self._world.orders.chats_by_pid(self._engine)[victim]
        await eventually(lambda: self._world.orders.chats_by_pid(self._engine)[victim] > before, self._patience)
        os.kill(victim, number)
        await self._until_it_has(2, without=victim)
        return True

    async def _until(self, name, is_there):
        async def reached():
            await asyncio.sleep(0.5)
            record = await self._traffic.call("record", name)
            assert record["status"] != "failed", record["error"]
            return is_there(record)

        await eventually(reached, self._patience, f"the production model {name}")

    async def _until_it_has(self, replicas, without=None):
        name, orders = self.names[-1], self._world.orders

        async def reached():
            await asyncio.sleep(0.3)
            running = orders.running(self._engine)
            flags = [start["arguments"] for start in orders.starts(self._engine) if start["pid"] in running]
            urls = {f"http://127.0.0.1:{words[words.index('--port') + 1]}" for words in flags}
            with suppress(BrokerError):
                published = await Buckets(self._world.broker).endpoints.get(name)
                return len(running) == replicas and without not in running and urls == set(published.urls)

        await eventually(reached, self._patience, f"{replicas} replicas of {name}")
        # Gateways follow within a second, and a NATS that stops before then leaves them with what they know.
        await asyncio.sleep(1)
