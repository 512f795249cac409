"""Submissions under seeded faults, and then the six guarantees. The seed fixes the choices, not their timing."""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelyard.workers.logs import configure_logs
from tests.chaos.run import run
from tests.chaos.worker import SAFEGUARDS
from tests.chaos.world import open_world


async def main(given):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))
    folder, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    print(f"Logs are in {folder}", flush=True)

    def say(line):
        print(f"{time.strftime('%H:%M:%S')} {line}", flush=True)

    async with open_world(folder, given.nats, given.nodes, without=given.without) as world:
        report = await run(world, given.seed, given.submissions, given.faults, given.patience, say)
        version = world.broker.client.connected_server_version
    kinds = Counter()
    for (kind, _), count in report.struck.items():
        kinds[kind] += count
    print(f"NATS {version.major}.{version.minor}.{version.patch} x {given.nodes}, {time.monotonic() - started:.0f} s")
    print(f"{report.submissions} submissions: {dict(report.outcomes)}")
    print(f"{kinds.total()} faults: {dict(kinds)}; never struck: {[key for key, n in report.struck.items() if not n]}")
    print(f"{report.chats} chats with prod were answered; the slowest took {report.slowest_chat:.1f} s")
    print(f"{report.joins} joined an engine, {report.adapters} were adapters, and {report.wakes} chats woke an engine")
    print(f"Evaluations: {dict(report.evaluations)}")
    print(f"Quiet {report.settled_after:.0f} s after the last request; exits of their own: {dict(+world.own_exits)}")
    print("\n".join(sorted(report.violations)) or "Every guarantee holds.")
    return bool(report.violations)


parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--submissions", type=int, default=1000, help="At least this many.")
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--nodes", type=int, default=3, choices=(1, 3), help="NATS servers.")
parser.add_argument("--nats", type=Path, help="The nats-server program.")
parser.add_argument("--patience", type=float, default=600, help="Seconds after which a submission is stuck.")
parser.add_argument("--without", action="append", default=[], choices=SAFEGUARDS, help="Take a safeguard away.")
configure_logs("text")
sys.exit(asyncio.run(main(parser.parse_args())))
