"""The Python client. Results are the API's JSON, typed by `modelyard.results`; errors are ModelyardError."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, Literal, get_args
from urllib.parse import quote, urlencode

from modelyard import results
from modelyard.errors import ModelyardError

Fields = Mapping[str, Any]
Goal = Literal["deployed", "serving"]
_UNAVAILABLE = ("gateway_unreachable", "broker_unavailable")
_UNFINISHED = ("pending", "running")
_MAX_WAIT = 60
_POLL = 0.25


class Client:
    """Without arguments it reads `MODELYARD_URL` and `MODELYARD_API_KEY`, and else finds the local stack."""

    def __init__(self, url: str | None = None, api_key: str | None = None, timeout: float = 330) -> None:
        # Imported late, so that `import modelyard` stays quick for the processes that never make a client.
        from modelyard.transport import Transport

        self._transport = Transport(url, api_key, timeout)
        self._send = self._transport.send
        self.url = self._transport.url

    def submit(self, submission: Fields, *, idempotency_key: str | None = None, selftest: bool = False) -> str:
        path = _with_query("/models/submit", selftest=selftest or None)
        return self._send("POST", path, submission, _once(idempotency_key))["submission_id"]

    def submit_grid(
        self, submission: Fields, grid: Mapping[str, Sequence[Any]], *, idempotency_key: str | None = None
    ) -> list[str]:
        """Submits each combination of the grid's values, with the last field changing fastest, and returns the ids.

        All are validated first. If the gateway then refuses one, the error names those that were submitted.
        """
        from modelyard.parsing.grid import recipes_of, refused_at

        fields = json.loads(json.dumps(submission, default=dict))
        recipes, ids = recipes_of(fields, grid), list[str]()
        for recipe in recipes:
            try:
                key = recipe.idempotency_key(idempotency_key)
                ids.append(self.submit(recipe.on_top_of(fields), idempotency_key=key))
            except ModelyardError as error:
                raise refused_at(recipe, error, ids, len(recipes)) from None
        return ids

    def find(self, submission: Fields) -> str | None:
        """The id of your live submission of this repo that has the same weights and recipe, if there is one."""
        return self._send("POST", "/models/find", submission)["submission_id"]

    def inspect(self, submission: Fields, *, manifest: bool = False) -> results.Verdict:
        return self._send("POST", _with_query("/models/inspect", manifest=manifest or None), submission)

    def preview(
        self,
        model: str | Fields,
        messages: Sequence[Fields],
        *,
        tools: Sequence[Fields] = (),
        chat_template_kwargs: Fields | None = None,
    ) -> results.Preview:
        """The exact prompt for OpenAI's messages. `model` is an id, an alias, or a submission that is not yet made."""
        chat = {"messages": messages, "tools": tools, "chat_template_kwargs": chat_template_kwargs or {}}
        return self._send(
            "POST", "/models/preview", {"submission_id" if isinstance(model, str) else "submission": model, **chat}
        )

    def resubmit(
        self,
        submission_id: str,
        changes: Fields | None = None,
        *,
        same_revision: bool = False,
        idempotency_key: str | None = None,
    ) -> str:
        path = _path(submission_id, "resubmit", same_revision=same_revision)
        return self._send("POST", path, changes or {}, _once(idempotency_key))["submission_id"]

    def check_resubmit(self, submission_id: str, changes: Fields | None = None, *, same_revision: bool = False) -> None:
        """Raises if the changes are not valid for it, and submits nothing."""
        self._send("POST", _path(submission_id, "resubmit", same_revision=same_revision, dry_run=True), changes or {})

    def import_record(self, record: Fields | bytes) -> results.ImportReport:
        """Of another system, as its fields or as a file's contents."""
        return self._send("POST", "/models/import", record)

    def record(self, submission_id: str) -> results.Record:
        return self._send("GET", _path(submission_id))

    def records(
        self, *, limit: int | None = None, **filters: str | bool | Sequence[str] | None
    ) -> Iterator[results.Record]:
        """Newest first and without logs. The filters are those of `GET /models/`, such as `tag=["lr=2e-3", "seed"]`."""
        return self._listed(_with_query("/models/", **filters, records=True, limit=min(limit or 200, 1000)), limit)

    def watch(self, submission_id: str) -> Iterator[results.Record]:
        """The record a few times a second, for ever, with only the new log lines. Outlasts a restart of the gateway."""
        after = 0

        def read() -> results.Record:
            return self._send("GET", _path(submission_id, logs_after=after))

        for record in _polled(read):
            after = max((line["sequence"] for line in record["logs"]), default=after)
            yield record

    def wait(self, submission_id: str, timeout: float | None = None, *, until: Goal = "deployed") -> results.Record:
        """The record once it is that far, or has ended. Look at its `status`: a failure is not raised.

        A model is `serving` once it is measured. Until then the operator's limits may still make it `inactive`.
        """
        if until not in get_args(Goal):
            raise ModelyardError("invalid_request", f"until must be 'deployed' or 'serving', but is {until!r}.")
        started, logs = time.monotonic(), []
        for record in self.watch(submission_id):
            logs += record["logs"]
            if is_settled(record, until):
                break
            if timeout is not None and time.monotonic() - started > timeout:
                raise ModelyardError("wait_timeout", f"{submission_id} is still {record['stage']} after {timeout:g} s.")
        record["logs"] = logs
        return record

    def wait_for_all(
        self, submission_ids: Sequence[str], timeout: float | None = None, *, until: Goal = "deployed"
    ) -> dict[str, results.Record]:
        """As `wait`, with one timeout for all. The records are by id, and are read when the last one is done."""
        started, names = time.monotonic(), [submission_ids] if isinstance(submission_ids, str) else submission_ids
        ids = [self.record(name)["submission_id"] for name in names]
        for name in ids:
            self.wait(name, timeout and max(round(timeout - (time.monotonic() - started), 1), 0), until=until)
        return {name: self.record(name) for name in ids}

    def compare(self, left: str, right: str, chat: Fields | str | None = None) -> results.Comparison:
        """Two ids or aliases side by side. With a chat or a message, each side also has a `reply` or an `error`."""
        chat = {"chat_history": [{"sender": "user", "message": chat}]} if isinstance(chat, str) else chat
        return self._send("POST", "/models/compare", {"left": left, "right": right, "chat": chat})

    def events(self, submission_id: str) -> list[results.LoggedEvent]:
        return self._send("GET", _path(submission_id, "events"))

    def flagged(self, submission_id: str) -> list[results.FlaggedReply]:
        """The replies that lowered its family-friendly score."""
        return self._send("GET", _path(submission_id, "flagged"))

    def measure_fidelity(self, submission_id: str, *, dataset: str | None = None) -> results.Measurement:
        """Starts comparing it with its source, and does not wait. Without a dataset it uses the bundled one."""
        return self._send("POST", _path(submission_id, "fidelity"), {} if dataset is None else {"dataset": dataset})

    def measurement(self, submission_id: str) -> results.Measurement:
        """Its latest measurement of fidelity."""
        return self._send("GET", _path(submission_id, "fidelity"))

    def watch_fidelity(self, submission_id: str) -> Iterator[results.Measurement]:
        """The measurement a few times a second, until it has ended. Outlasts a restart of the gateway."""
        for measurement in _polled(lambda: self.measurement(submission_id)):
            yield measurement
            if measurement["status"] not in _UNFINISHED:
                return

    def fidelity(
        self, submission_id: str, *, dataset: str | None = None, timeout: float | None = None
    ) -> results.Fidelity:
        """Measures it, and waits for the figures. Raises if there are none. A timeout does not cancel it."""
        started, name = time.monotonic(), self.measure_fidelity(submission_id, dataset=dataset)["submission_id"]
        for measurement in self.watch_fidelity(name):
            if measurement["status"] in _UNFINISHED and timeout is not None and time.monotonic() - started > timeout:
                message = f"The measurement has not ended after {timeout:g} s. {measurement['progress']['detail']}"
                raise ModelyardError("wait_timeout", message.strip())
        return figures_of(measurement)

    def cancel_fidelity(self, submission_id: str) -> results.Measurement:
        return self._send("POST", _path(submission_id, "fidelity", "cancel"))

    def engines(self) -> list[results.EngineSummary]:
        return self._send("GET", "/engines")

    def engine(self, engine_id: str) -> results.EngineReport:
        """What it runs on, and the memory that it uses."""
        return self._send("GET", f"/engines/{_part(engine_id)}")

    def sleep(self, engine_id: str) -> results.EngineReport:
        """Puts an engine to sleep until its next chat. The report is from just before."""
        return self._send("POST", f"/engines/{_part(engine_id)}/sleep")

    def cost(
        self, *, since: datetime | str | None = None, until: datetime | str | None = None, by: str = "submission"
    ) -> results.CostReport:
        """By `submission`, `owner` or `repo`. A time without a zone is UTC, and the default period is the last day."""
        return self._send("GET", _with_query("/cost", since=since or None, until=until or None, by=by))

    def scale(self, submission_id: str, replicas: int) -> results.Scaled:
        return self._send("POST", _path(submission_id, "scale"), {"replicas": replicas})

    def pin(self, submission_id: str, pinned: bool = True) -> results.Pinned:
        return self._send("POST", _path(submission_id, "pin"), {"pinned": pinned})

    def deactivate(self, submission_id: str, reason: str = "", *, force: bool = False) -> results.Ended:
        return self._send("POST", _path(submission_id, "deactivate", reason=reason or None, force=force or None))

    def teardown(self, submission_id: str, reason: str = "", *, force: bool = False) -> results.Ended:
        return self._send("POST", _path(submission_id, "teardown", reason=reason or None, force=force or None))

    def aliases(self) -> dict[str, str]:
        return self._send("GET", "/aliases")

    def alias(self, name: str, submission_id: str) -> results.MovedAlias:
        return self._send("PUT", f"/aliases/{_part(name)}", {"submission_id": submission_id})

    def alias_history(self, name: str) -> list[results.Move]:
        """The newest move first."""
        return self._send("GET", f"/aliases/{_part(name)}/history")

    def rollback(self, name: str, *, wait: bool = True) -> results.RolledBack:
        """Puts the alias's previous holder back, and returns when it serves. Raises if it cannot be started."""
        answer: results.RolledBack = self._send("POST", f"/aliases/{_part(name)}/rollback?wait=0")
        deadline = time.monotonic() + _MAX_WAIT
        for record in self.watch(answer["submission_id"]) if wait and not answer["serving"] else ():
            if error := record["error"]:
                raise ModelyardError(error["code"], f"{name} has not moved. {error['message']}", error["hint"])
            if record["status"] not in ("pending", "deployed"):
                raise ModelyardError("not_serving", f"{name} has not moved: {record['submission_id']} has ended.")
            if record["stage"] != "serving":
                deadline = time.monotonic() + _MAX_WAIT
            elif name in (record["aliases"] or []):
                answer["serving"] = True
                break
            elif time.monotonic() > deadline:
                raise ModelyardError(
                    "wait_timeout", f"{record['submission_id']} serves, but {name} has not moved to it."
                )
        return answer

    def remove_alias(self, name: str) -> results.RemovedAlias:
        return self._send("DELETE", f"/aliases/{_part(name)}")

    def chat(self, submission_id: str, chat: Fields) -> results.Reply:
        return self._send("POST", _path(submission_id, "chat"), chat)

    def complete(self, request: Fields) -> results.ChatCompletion:
        """In OpenAI's shape."""
        return self._send("POST", "/v1/chat/completions", {**request, "stream": False})

    def stream(self, request: Fields) -> Iterator[dict[str, Any]]:
        """The same, as OpenAI's chunks."""
        return self._transport.events("/v1/chat/completions", {**request, "stream": True})

    def complete_text(self, request: Fields) -> results.TextCompletion:
        """OpenAI's text completions."""
        return self._send("POST", "/v1/completions", {**request, "stream": False})

    def models(self) -> list[results.ModelCard]:
        """Those that this key can chat with."""
        return self._send("GET", "/v1/models")["data"]

    def model(self, submission_id: str) -> results.ModelCard:
        return self._send("GET", f"/v1{_path(submission_id)}")

    def battle(self, chat: Fields) -> results.BlindReplies:
        return self._send("POST", "/arena/chat", chat)

    def vote(self, battle_id: str, winner: Literal["left", "right", "tie"]) -> results.Outcome:
        return self._send("POST", f"/arena/battles/{_part(battle_id)}/vote", {"winner": winner})

    def import_battles(self, battles: Sequence[Fields] | bytes) -> results.BattlesReport:
        """Up to 10,000, or a file's contents. Look at `rejected`: a wrong row is not raised."""
        return self._send("POST", "/arena/battles", battles if isinstance(battles, bytes) else list(battles))

    def leaderboard(
        self, *, live: bool = False, tag: str | Sequence[str] = (), limit: int | None = None
    ) -> Iterator[results.Record]:
        """The best first. Each `tag` is `key=value`, or a key alone for any value."""
        path = _with_query("/leaderboard", live=live or None, tag=tag, limit=min(limit or 1000, 1000))
        return self._listed(path, limit)

    def retire(self, *, dry_run: bool = False) -> list[results.Retirement]:
        return self._send("POST", "/arena/retire", {"dry_run": dry_run})

    def judges(self) -> list[results.ExternalJudge]:
        return self._send("GET", "/judges")

    def add_judge(
        self,
        name: str,
        url: str,
        model: str,
        key: str = "",
        *,
        max_calls: int | None = None,
        concurrency: int | None = None,
    ) -> results.ExternalJudge:
        """An OpenAI-compatible service. It replaces a judge of the same name."""
        body = {"url": url, "model": model, "key": key, "max_calls": max_calls, "concurrency": concurrency}
        return self._send(
            "PUT", f"/judges/{_part(name)}", {field: one for field, one in body.items() if one is not None}
        )

    def remove_judge(self, name: str) -> results.RemovedJudge:
        return self._send("DELETE", f"/judges/{_part(name)}")

    def judge_pairs(self, name: str, pairs: Sequence[Fields], criteria: str | None = None) -> list[results.PairVerdict]:
        """Up to 8 of `{messages, left, right}`. A verdict has the left reply's share of the win in each order."""
        return self._send("POST", f"/judges/{_part(name)}/verdicts", {"pairs": list(pairs), "criteria": criteria})

    def add_dataset(
        self, name: str, rows: Sequence[Fields | str] | bytes, *, filename: str = "", skip_bad_rows: bool = False
    ) -> results.AddedDataset:
        """From rows, or from a file's contents. The ending of `filename` tells a table from plain text."""
        from modelyard.domain.evaluations.dataset import MAX_BYTES
        from modelyard.parsing.datasets.rows import file_too_large

        if not isinstance(rows, bytes):
            rows, filename = "\n".join(json.dumps(row, default=dict) for row in rows).encode(), "rows.jsonl"
        if len(rows) > MAX_BYTES:
            raise file_too_large()
        path = _with_query(f"/datasets/{_part(name)}", filename=filename or None, skip_bad_rows=skip_bad_rows or None)
        return self._send("PUT", path, rows)

    def datasets(self) -> list[results.Dataset]:
        return self._send("GET", "/datasets")

    def dataset(self, name: str, *, sample: int = 3) -> results.ShownDataset:
        return self._send("GET", _with_query(f"/datasets/{_part(name)}", sample=sample))

    def remove_dataset(self, name: str, *, developer_uid: str | None = None) -> results.RemovedDataset:
        """With its replies, verdicts and votes. An admin may name its owner."""
        return self._send("DELETE", _with_query(f"/datasets/{_part(name)}", developer_uid=developer_uid))

    def evaluate(
        self,
        models: Sequence[str],
        *,
        dataset: str | None = None,
        baseline: str | None = None,
        judge: str | None = None,
        criteria: str | None = None,
        all: bool = False,
        tolerance: float | None = None,
    ) -> results.Evaluation:
        """Starts comparing these ids or aliases, and does not wait. Without a dataset it uses the bundled one."""
        given = {"dataset": dataset, "baseline": baseline, "judge": judge, "criteria": criteria, "tolerance": tolerance}
        body = {"models": [models] if isinstance(models, str) else list(models), "all": all}
        return self._send("POST", "/evaluations", body | {key: one for key, one in given.items() if one is not None})

    def evaluation(self, evaluation_id: str) -> results.Evaluation:
        return self._send("GET", _evaluation_path(evaluation_id))

    def evaluations(self, *, status: str | None = None, limit: int | None = None) -> list[results.Evaluation]:
        """Newest first."""
        return self._send("GET", _with_query("/evaluations", status=status, limit=limit))

    def watch_evaluation(self, evaluation_id: str) -> Iterator[results.Evaluation]:
        """The evaluation a few times a second, until it has ended. Outlasts a restart of the gateway."""
        for evaluation in _polled(lambda: self.evaluation(evaluation_id)):
            yield evaluation
            if evaluation["status"] not in _UNFINISHED:
                return

    def wait_for_evaluation(self, evaluation_id: str, timeout: float | None = None) -> results.Evaluation:
        """The evaluation once it has ended. Look at its `status`: a failure is not raised."""
        started = time.monotonic()
        for evaluation in self.watch_evaluation(evaluation_id):
            if evaluation["status"] in _UNFINISHED and timeout is not None and time.monotonic() - started > timeout:
                message = f"{evaluation_id} has not ended after {timeout:g} s. {evaluation['progress']['detail']}"
                raise ModelyardError("wait_timeout", message.strip())
        return evaluation

    def cancel_evaluation(self, evaluation_id: str) -> results.Evaluation:
        return self._send("POST", _evaluation_path(evaluation_id, "cancel"))

    def delete_evaluation(self, evaluation_id: str) -> results.DeletedEvaluation:
        return self._send("DELETE", _evaluation_path(evaluation_id))

    def keep_best(self, evaluation_id: str, top: int, *, dry_run: bool = False) -> list[results.Retirement]:
        """Deactivates your candidates that are clearly outside the best `top`, except those with a `spared_as`."""
        return self._send("POST", _evaluation_path(evaluation_id, "keep"), {"top": top, "dry_run": dry_run})

    def evaluation_pairs(
        self,
        evaluation_id: str,
        model: str | None = None,
        *,
        order: Literal["worst", "best"] = "worst",
        offset: int = 0,
        limit: int | None = None,
    ) -> results.PairPage:
        """One page of a candidate's replies beside the baseline's. Without a model, the best candidate's."""
        path = _evaluation_path(evaluation_id, "pairs")
        return self._send("GET", _with_query(path, model=model, order=order, offset=offset, limit=limit))

    def export_evaluation(
        self,
        evaluation_id: str,
        model: str | None = None,
        *,
        format: Literal["csv", "jsonl"] = "jsonl",
        all: bool = False,
    ) -> Iterator[bytes]:
        """The pieces of a file of the pairs, or of one candidate's. Those without a verdict come only with `all`."""
        path = _evaluation_path(evaluation_id, "export")
        return self._transport.download(_with_query(path, model=model, format=format, all=all or None))

    def ballot(self, evaluation_id: str) -> results.Ballot | None:
        """A pair to vote on, without the models' names. None if no pair is left for this key."""
        return self._send("GET", _evaluation_path(evaluation_id, "ballot"))["ballot"]

    def vote_on_pair(
        self, evaluation_id: str, ballot_id: str, winner: Literal["left", "right", "tie"]
    ) -> results.CountedVote:
        return self._send("POST", _evaluation_path(evaluation_id, "votes"), {"ballot_id": ballot_id, "winner": winner})

    def agreement(self, evaluation_id: str) -> results.Agreement:
        """Between the evaluation's judge and the votes on its pairs."""
        return self._send("GET", _evaluation_path(evaluation_id, "agreement"))

    def create_key(
        self, name: str, role: Literal["admin", "developer", "app"] = "developer", quota: Fields | None = None
    ) -> results.CreatedKey:
        return self._send("POST", "/keys", {"name": name, "role": role, "quota": quota or {}})

    def keys(self) -> list[results.Key]:
        return self._send("GET", "/keys")

    def own_key(self) -> results.Key:
        return self._send("GET", "/keys/me")

    def sign_in_link(self) -> str:
        """It signs a browser in to the web pages with this key, once."""
        return self.url + self._send("POST", "/keys/me/link")["path"]

    def set_quota(self, key_id: str, quota: Fields) -> results.Key:
        return self._send("PUT", f"/keys/{_part(key_id)}/quota", quota)

    def revoke_key(self, key_id: str) -> results.Key:
        return self._send("DELETE", f"/keys/{_part(key_id)}")

    def credentials(self) -> dict[str, results.CredentialUse]:
        return self._send("GET", "/credentials")

    def store_credential(
        self, name: str, token: str, organizations: Sequence[str], developers: Sequence[str] = ("admin",)
    ) -> results.ChangedCredential:
        body = {"token": token, "organizations": list(organizations), "developers": list(developers)}
        return self._send("PUT", f"/credentials/{_part(name)}", body)

    def remove_credential(self, name: str) -> results.ChangedCredential:
        return self._send("DELETE", f"/credentials/{_part(name)}")

    def workers(self) -> list[results.Presence]:
        return self._send("GET", "/workers")

    def sweep(self, *, dry_run: bool = False, remove_unknown: bool = False) -> results.SweepReport:
        return self._send("POST", "/sweep", {"dry_run": dry_run, "remove_unknown": remove_unknown})

    def ready(self) -> results.Probe:
        """Raises unless the gateway and NATS answer."""
        return self._send("GET", "/readyz")

    def request(self, method: str, path: str, body: Fields | None = None) -> Any:
        """Any route, such as one of a newer gateway."""
        return self._send(method, path, body)

    def _listed(self, path: str, limit: int | None) -> Iterator[results.Record]:
        return islice((record for page in self._transport.pages(path) for record in page.values()), limit or None)


def is_settled(record: results.Record, goal: Goal) -> bool:
    """Whether it has reached the goal, or has ended."""
    if goal == "serving" and record["status"] == "deployed":
        return record["stage"] == "serving"
    return record["status"] != "pending"


def figures_of(ended: results.Measurement) -> results.Fidelity:
    """Raises if the measurement has failed or was cancelled, although it may hold the figures of an earlier one."""
    if error := ended["error"]:
        message = f"The fidelity of {ended['submission_id']} was not measured. {error['message']}"
        raise ModelyardError(error["code"], message, error["hint"])
    if ended["status"] != "done" or ended["fidelity"] is None:
        raise ModelyardError("no_verdict", "The measurement was cancelled.", "Measure again.")
    return ended["fidelity"]


def _polled(read: Callable[[], Any]) -> Iterator[Any]:
    answered = time.monotonic()
    while True:
        try:
            answer = read()
        except ModelyardError as error:
            if error.code == "rate_limited":
                time.sleep(1)
            elif error.code not in _UNAVAILABLE or time.monotonic() - answered > _MAX_WAIT:
                raise
        else:
            yield answer
            answered = time.monotonic()
        time.sleep(_POLL)


def _once(idempotency_key: str | None) -> dict[str, str]:
    return {"Idempotency-Key": idempotency_key} if idempotency_key else {}


def _part(name: str) -> str:
    """Dots are escaped too, or httpx would read the name `..` as a step up in the path."""
    return quote(name, safe="").replace(".", "%2E")


def _evaluation_path(evaluation_id: str, *rest: str) -> str:
    if not evaluation_id or "/" in evaluation_id:
        raise ModelyardError("not_found", f"There is no evaluation {evaluation_id!r}.", "See `modelyard evaluations`.")
    return "/".join(("/evaluations", _part(evaluation_id), *rest))


def _with_query(path: str, **values: object) -> str:
    query = urlencode({key: value for key, value in values.items() if value is not None}, doseq=True)
    return f"{path}?{query}" if query else path


def _path(submission_id: str, *rest: str, **query: object) -> str:
    if not submission_id or "/" in submission_id:
        hint = "An id looks like owner-name_v1; see `modelyard list`."
        raise ModelyardError("not_found", f"There is no submission {submission_id!r}.", hint)
    return _with_query("/".join(("/models", _part(submission_id), *rest)), **query)
