"""A running uploader, seen from outside: by its events, its replies and what it stores."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager
from functools import partial

from modelyard.broker.buckets.rows import SubmissionToken
from modelyard.broker.rpc.inspect import INSPECT_SUBJECT, InspectRequest, Verdict
from modelyard.domain.submissions import events as ev
from modelyard.workers.service import running
from modelyard_uploader.service import setup
from tests.support.buckets import Buckets
from tests.support.waiting import eventually


class Driver:
    def __init__(self, settings, broker, store, hub, fork_server, folder):
        self.settings = settings
        self.broker = broker
        self.store = store
        self.hub = hub
        self.fork_server = fork_server
        self._folder = folder
        self._numbers = itertools.count(1)

    @asynccontextmanager
    async def running(self, **changes):
        async with running(
            "uploader", partial(setup, fork_server=self.fork_server), self.settings.model_copy(update=changes)
        ):
            yield self

    def publish(self, folder, repo="owner/model", **options):
        self.hub.add(repo, folder, **options)
        return repo

    def watch_tasks(self, monkeypatch):
        """The names of the tasks that children run from now on."""
        tasks, run = [], self.fork_server.run
        monkeypatch.setattr(
            self.fork_server, "run", lambda task, *args: tasks.append(task.__name__) or run(task, *args)
        )
        return tasks

    async def submit(self, repo, token=None, **fields):
        submission_id = f"model_v{next(self._numbers)}"
        if token:
            await Buckets(self.broker).tokens.put(submission_id, SubmissionToken(token=token, stored_at=time.time()))
        submitted = ev.Submitted(model_repo=str(repo), request_id=submission_id, **fields)
        await self.broker.events.append(submission_id, submitted)
        self.last = submission_id
        return submission_id

    async def outcome(self, submission_id):
        async def ended():
            state = await self.broker.events.state(submission_id)
            return state.get(ev.Uploaded) or state.get(ev.Failed)

        return await eventually(ended, timeout=180, what=f"the upload of {submission_id}")

    async def upload(self, repo, **fields):
        outcome = await self.outcome(await self.submit(repo, **fields))
        assert isinstance(outcome, ev.Uploaded), outcome
        return outcome

    async def refusal(self, repo, **fields):
        """The `failed` event, which has to have come at the first attempt."""
        outcome = await self.outcome(await self.submit(repo, **fields))
        assert isinstance(outcome, ev.Failed), outcome
        assert "Attempt" not in await self.log(), outcome
        assert outcome.hint
        return outcome

    async def ask(self, repo, token=None, preview=None, **fields):
        submission = ev.Submitted(model_repo=str(repo), **fields)
        request = InspectRequest(submission=submission, hf_auth_token=token, preview=preview)
        body = request.model_dump_json(exclude_unset=True).encode()
        return await self.broker.client.request(INSPECT_SUBJECT, body, timeout=120)

    async def verdict(self, repo, **fields):
        return Verdict.model_validate_json((await self.ask(repo, **fields)).data)

    async def plan(self, repo, **fields):
        verdict = await self.verdict(repo, **fields)
        assert verdict.accepted, verdict
        return verdict.plan

    async def log(self, submission_id=None):
        return "\n".join(line.entry for line in await self.broker.journal.lines(submission_id or self.last))

    async def fetch(self, uploaded):
        """The artifact of an `Uploaded` or an `Adapter` as a folder, each file checked against the manifest."""
        folder = self._folder / f"artifact-{next(self._numbers)}"
        folder.mkdir()
        for file in self.store.manifest(uploaded.artifact).files:
            await asyncio.to_thread(self.store.download, uploaded.artifact, file, folder / file.name, lambda _: None)
        return folder

    async def artifact(self, source, **fields):
        """From a model's folder, by way of the Hub, to the folder of its artifact."""
        return await self.fetch(await self.upload(self.publish(source), **fields))
