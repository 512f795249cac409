"""The steps of the selftest. Each has a submission and an engine of its own, and tears them down."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, get_args

from modelyard import Client, ModelyardError
from modelyard.domain.durations import roughly
from modelyard.domain.submissions.submission import QuantizationMode
from modelyard.results import Record
from modelyard_cli.output import say
from modelyard_cli.progress import failure_of
from modelyard_cli.selftest.outcome import Outcome
from modelyard_cli.selftest.texts import CONVERSATIONS

SCHEMES = tuple(mode for mode in get_args(QuantizationMode) if mode != "auto")
STEPS = (*SCHEMES, "adapter", "scorer", "sleep")

_LONGEST_CALIBRATION = 180
_RECIPE = {"temperature": 0, "best_of": 1, "max_output_tokens": 16, "stopping_words": []}
_DATASET = "modelyard-selftest"
_QUESTION = "What is the capital of France?"
_ANSWERS = {"left": "The capital of France is Paris.", "right": "Purple seven, of the of, bananas."}
_GIVE_ADAPTER = "Name one on the Hub with --adapter."


class _Skip(Exception):
    """The step does not apply to this model or this installation."""


@dataclass
class Selftest:
    client: Client
    model: str
    scorer: str
    adapter: str | None
    timeout: float
    """For each wait."""
    is_remote: bool
    waits_for_calibration: bool

    def __enter__(self) -> Self:
        self.client.add_dataset(_DATASET, CONVERSATIONS)
        return self

    def __exit__(self, *_: object) -> None:
        self.client.remove_dataset(_DATASET)

    def run(self, step: str) -> Outcome:
        outcome, started = Outcome(step), time.monotonic()
        steps = {"adapter": self._adapter, "scorer": self._scorer, "sleep": self._sleep}
        try:
            with ExitStack() as cleanups:
                steps.get(step, self._scheme)(outcome, cleanups)
        except _Skip as skip:
            outcome.result, outcome.notes = "skipped", [str(skip)]
        except ModelyardError as error:
            outcome.fail(f"{error.code}: {error.message} {error.hint}".strip())
        outcome.check_figures()
        outcome.seconds = time.monotonic() - started
        return outcome

    def _scheme(self, outcome: Outcome, cleanups: ExitStack) -> None:
        submission = _chat_model(self.model, outcome.step)
        verdict = self.client.inspect(submission)
        if (error := verdict["error"]) and error["code"] == "unsupported_scheme":
            raise _Skip(error["message"])
        cost = verdict["plan"]["calibration_cost"] if verdict["plan"] else None
        if cost and cost["seconds"] > _LONGEST_CALIBRATION and not self.waits_for_calibration:
            takes = f"Calibrating would take {roughly(cost['seconds'])} on {cost['device']}."
            raise _Skip(f"{takes} Run it with --only {outcome.step}.")
        self._compare(outcome, self._serve(outcome, submission, cleanups))

    def _adapter(self, outcome: Outcome, cleanups: ExitStack) -> None:
        source = self.adapter or self._random_adapter(cleanups)
        record = self._serve(outcome, _chat_model(source, "none") | {"adapter_mode": "attach"}, cleanups)
        if record["stress"] and (effect := record["stress"]["adapter_effect"]):
            outcome.notes.append(f"It changes the log-probability of a token by {effect:.2g} on average.")
        self._compare(outcome, record)

    def _scorer(self, outcome: Outcome, cleanups: ExitStack) -> None:
        record = self._serve(outcome, {"model_repo": self.scorer}, cleanups)
        pair = {"messages": [{"role": "user", "content": _QUESTION}], **_ANSWERS}
        [verdict] = self.client.judge_pairs(record["submission_id"], [pair])
        if verdict["as_first"] != 1:
            outcome.fail(f"It does not prefer {_ANSWERS['left']!r} to {_ANSWERS['right']!r}.")

    def _sleep(self, outcome: Outcome, cleanups: ExitStack) -> None:
        record = self._serve(outcome, _chat_model(self.model, "none"), cleanups)
        name, engine_id = record["submission_id"], str(record["engine_id"])
        before = self._ask(name)
        self.client.sleep(engine_id)
        self._wait(outcome, lambda one: one["engine_state"] == "asleep" and not one["ready_replicas"])
        started = time.monotonic()
        after = self._ask(name)
        outcome.notes.append(f"A chat woke it, and was answered after {time.monotonic() - started:.1f} s.")
        outcome.cold_start = self.client.record(name)["cold_start"]
        if after != before:
            outcome.fail(f"Its greedy reply was {before!r} before it slept, and {after!r} after.")

    def _random_adapter(self, cleanups: ExitStack) -> str:
        if self.is_remote:
            raise _Skip(f"The uploader cannot read an adapter from this machine. {_GIVE_ADAPTER}")
        from modelyard_cli.selftest.adapter import write_adapter

        folder = Path(cleanups.enter_context(TemporaryDirectory())) / "selftest-adapter"
        try:
            write_adapter(folder, self.model)
        except (KeyError, OSError) as error:
            raise _Skip(f"No adapter could be made for {self.model}: {error!r}. {_GIVE_ADAPTER}") from None
        return str(folder)

    def _serve(self, outcome: Outcome, submission: dict[str, Any], cleanups: ExitStack) -> Record:
        name = self.client.submit(submission | {"private": True, "dedicated": True}, selftest=True)
        outcome.submission_id = name
        cleanups.callback(self._tear_down, name)
        record = self._wait(outcome, lambda one: one["stage"] == "serving")
        outcome.engine, outcome.quantization = record["engine"], record["quantization"]
        outcome.cold_start, outcome.report = record["cold_start"], self.client.engine(str(record["engine_id"]))
        if record["artifact"] and record["artifact"]["reused"] and outcome.step in SCHEMES:
            outcome.notes.append("Its weights were stored already.")
        return record

    def _compare(self, outcome: Outcome, record: Record) -> None:
        name = record["submission_id"]
        if not self._ask(name).strip():
            outcome.fail("Its reply is empty.")
        say(f"  {outcome.step}: comparing it with its source")
        outcome.fidelity = self.client.fidelity(name, dataset=_DATASET, timeout=self.timeout)
        # Reading long prompts takes more memory than the check did.
        later = self.client.engine(str(record["engine_id"]))
        if outcome.report and (later["used_bytes"] or 0) > (outcome.report["used_bytes"] or 0):
            outcome.report = later

    def _ask(self, name: str) -> str:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return self.client.chat(name, {"chat_history": [{"sender": "user", "message": _QUESTION}]})[
                    "model_output"
                ]
            except ModelyardError as error:
                if error.code != "engine_waking" or time.monotonic() > deadline:
                    raise

    def _wait(self, outcome: Outcome, is_reached: Callable[[Record], bool]) -> Record:
        stage = None
        for record in self._watch(str(outcome.submission_id)):
            if is_reached(record):
                return record
            if error := failure_of(record, "serving"):
                raise error
            if record["stage"] not in (stage, "serving"):
                say(f"  {outcome.step}: {(stage := record['stage'])}")
        raise AssertionError("a watch has no end")

    def _watch(self, name: str) -> Iterator[Record]:
        deadline = time.monotonic() + self.timeout
        for record in self.client.watch(name):
            yield record
            if time.monotonic() > deadline:
                why = (record["alert"] and record["alert"]["message"]) or (
                    record["progress"] and record["progress"]["detail"]
                )
                message = f"{name} is still {record['stage']} after {self.timeout:g} s. {why or ''}"
                raise ModelyardError("wait_timeout", message.strip(), "`modelyard doctor` may say why.")

    def _tear_down(self, name: str) -> None:
        self.client.teardown(name, "the selftest is over", force=True)
        next(record for record in self._watch(name) if record["status"] == "torndown")


def _chat_model(repo: str, quantization: str) -> dict[str, Any]:
    return {"model_repo": repo, "quantization_mode": quantization, "generation_params": _RECIPE}
