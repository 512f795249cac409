"""One run: traffic and faults together, then quiet, then the checks."""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from modelyard.broker.connection import BrokerError
from modelyard.domain.submissions import events as ev
from tests.chaos import faults, invariants, repos
from tests.chaos.evaluations import Team
from tests.chaos.production import Production
from tests.chaos.traffic import Traffic

_USERS = 12
_KEPT = 3
_FAULTS_AT_ONCE = 2


@dataclass
class Report:
    violations: set = field(default_factory=set)
    """Each starts with the number of its guarantee."""
    struck: Counter = field(default_factory=Counter)
    outcomes: Counter = field(default_factory=Counter)
    submissions: int = 0
    settled_after: float = 0
    chats: int = 0
    slowest_chat: float = 0
    joins: int = 0
    adapters: int = 0
    wakes: int = 0
    """Chats that woke an engine."""
    evaluations: Counter = field(default_factory=Counter)


async def run(world, seed, submissions, fault_count, patience=600, say=lambda _: None, only=None):
    """`patience` is for any one submission while faults go on, and for everything to settle afterwards."""
    await asyncio.to_thread(repos.fill, world.hub, world.folder / "repos", world.folder / "canary")
    report, traffic = Report(), Traffic(world, seed, patience)
    strangers = await asyncio.to_thread(invariants.Strangers, world)
    watching = asyncio.create_task(invariants.watch_artifacts(world, traffic, report.violations))
    production = traffic.production = Production(world, traffic, patience)
    await production.open()
    chatting, visiting = asyncio.create_task(production.chat()), asyncio.create_task(traffic.visit_kept())
    team = Team(traffic, patience)
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(traffic.run(submissions, _USERS, _KEPT))
            if any(worker.service == "evaluator" for worker in world.workers):
                group.create_task(team.run())
            await _inject(world, traffic, report, seed, submissions, fault_count, say, only)
            traffic.is_needed = team.is_needed = False
        report.evaluations = team.outcomes
        report.violations |= team.violations
        chatting.cancel()
        visiting.cancel()
        report.chats, report.slowest_chat = production.answered, production.slowest
        report.violations |= {f"1: {line}" for line in traffic.stuck}
        for name in traffic.kept:
            await traffic.chat(name)
        await production.close()
        started = time.monotonic()
        for is_last in (False, True):
            # Once with some still serving, and once with nothing left.
            for name in traffic.kept if is_last else ():
                await traffic.call("teardown", name)
            if not report.violations:
                report.violations |= await _settle(world, traffic, strangers, patience)
            report.settled_after = report.settled_after or time.monotonic() - started
        report.violations |= {f"6: {count} chats failed with {cause}" for cause, count in production.failures.items()}
        report.violations |= {f"3: {line}" for line in traffic.wrong_replies}
    finally:
        watching.cancel()
        chatting.cancel()
        visiting.cancel()
    states = await invariants.states_in(world.broker)
    report.submissions = len(traffic.accepted)
    report.outcomes.update(_outcome(states[name], repo) for name, repo in traffic.accepted.items() if name in states)
    served = [state for state in states.values() if state.get(ev.Deployed) and state.get(ev.Uploaded)]
    report.joins = sum(state.require(ev.Deployed).engine_id is not None for state in served)
    report.adapters = sum(state.require(ev.Uploaded).adapter is not None for state in served)
    report.wakes = traffic.wakes
    return report


async def _inject(world, traffic, report, seed, submissions, count, say, only):
    chance, busy = random.Random(seed), set()
    cards = itertools.chain.from_iterable(faults.deck(world, chance, only) for _ in itertools.count())
    claimed = 0

    async def lane():
        nonlocal claimed
        while claimed < count and not (traffic.stuck or report.violations):
            claimed += 1
            # Spread over the submissions.
            while traffic.started < submissions * (claimed - 1) / count and not traffic.stuck:
                await asyncio.sleep(0.2)
            kind, detail, fault = next(cards)
            # Two faults of one server would end each other.
            target = kind.split()[0] if " at" not in kind else detail
            while target in busy:
                await asyncio.sleep(0.1)
            busy.add(target)
            has_struck = await fault(world, random.Random(chance.random()), traffic)
            busy.discard(target)
            say(f"{traffic.started:5} submitted; {kind} {detail}{'' if has_struck else ' (missed)'}")
            report.struck[kind, detail] += has_struck
            claimed -= not has_struck
            await asyncio.sleep(chance.uniform(0, 2))

    await asyncio.gather(*(lane() for _ in range(_FAULTS_AT_ONCE)))


async def _settle(world, traffic, strangers, patience):
    deadline = time.monotonic() + patience
    found = ["1: NATS does not answer"]
    while found and time.monotonic() < deadline:
        with suppress(BrokerError):
            found = await invariants.check(world, traffic, strangers)
        if any(line[0] in "3456" for line in found):
            break
        await asyncio.sleep(1 if found else 0)
    return set(found)


def _outcome(state, repo):
    if failed := state.get(ev.Failed):
        return "refused, as it should be" if failed.code == repos.DOOMED.get(repo) else f"failed with {failed.code}"
    return "served" if state.get(ev.Checked) else "ended on request before it served"
