"""How long a start took, from the engine's output to the record, the log and the page."""

import os
import signal

from modelyard.domain.submissions import events as ev
from modelyard.runtimes.kubernetes.start_times import fetching_and_total
from modelyard_cli.output import show_record
from tests.gateway.test_pages import signed_in
from tests.support.engine_pods import container
from tests.support.waiting import eventually

# In the formats of vLLM 0.35, with two GPUs.
COMPILED = """
(Worker_TP0 pid=7) INFO 01-02 03:04:05 [default_loader.py:572] Loading weights took 9.00 seconds
(Worker_TP1 pid=8) INFO 01-02 03:04:05 [model_runner.py:461] Model loading took 7.5 GiB memory and 10.250000 seconds
(Worker_TP0 pid=7) INFO 01-02 03:04:06 [model_runner.py:461] Model loading took 7.5 GiB memory and 10.000000 seconds
INFO 01-02 03:05:00 [core.py:445] init engine (profile, create kv cache, warmup model) took 52.50 s (compilation: {} s)
"""


async def test_the_record_has_the_latest_start_and_keeps_the_first_after_a_teardown(api, installation, capsys):
    installation.orders.give("a", "output", COMPILED.format("40.00"))
    async with installation.services("deployer", "reaper"):
        await installation.serve("a")
        record = await api.ok("GET", "/models/a")
        first = record["cold_start"]
        assert (first["loading"], first["compiling"], first["warming_up"]) == (10.25, 40, 12.5)
        assert 0 < first["fetching"] < first["total"]
        assert (await installation.event("a", ev.Deployed)).cold_start.model_dump() == first
        show_record(record)
        assert f"cold_start: {first}" in capsys.readouterr().out
        async with signed_in(api) as browser:
            await browser.call("GET", "/ui/models/a")
            assert "loading 10.2 s, compiling 40.0 s, warming up 12.5 s)" in browser.text

        installation.orders.give("a", "output", COMPILED.format("4.00"))
        os.kill(*installation.orders.running("a"), signal.SIGKILL)

        async def both_are_logged():
            lines = [line.entry for line in await installation.broker.journal.lines("a")]
            return [line.split(", ")[2] for line in lines if "first request" in line] == expected

        expected = ["compiling 40.0 s", "compiling 4.0 s"]
        await eventually(both_are_logged)
        assert (await api.ok("GET", "/models/a"))["cold_start"]["compiling"] == 4
        await installation.tear_down("a")
    assert (await api.ok("GET", "/models/a"))["cold_start"] == first


def test_a_pods_start_counts_from_its_node_or_from_its_engines_restart():
    def at(second):
        return f"2026-01-02T03:04:{second:02}Z"

    def pod(restarts, *init):
        times = {"PodScheduled": 1, "Ready": 50}
        conditions = [{"type": name, "status": "True", "lastTransitionTime": at(when)} for name, when in times.items()]
        engine = container(ready=True, restarts=restarts, running={"startedAt": at(20)})
        return {"status": {"conditions": conditions, "containerStatuses": [engine], "initContainerStatuses": init}}

    fetch = container("fetch", terminated={"startedAt": at(5), "finishedAt": at(17)})
    assert fetching_and_total(pod(0, fetch)) == (12, 49)
    assert fetching_and_total(pod(0)) == (None, 49)
    assert fetching_and_total(pod(1, fetch)) == (None, 30)
    assert fetching_and_total({"status": {}}) == (None, None)
