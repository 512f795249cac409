"""Gives each model of an evaluation an id, by reusing a submission or making one, and notices those that fail."""

from modelyard import Client, ModelyardError
from modelyard.results import Problem, Record
from modelyard_cli.commands.datasets import with_stored_dataset
from modelyard_cli.evaluating.arguments import Model
from modelyard_cli.output import say
from modelyard_cli.progress import failure_of, follow


class Submissions:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._known: list[tuple[Model, str]] = []
        self.new: list[str] = []
        self.sources: dict[str, str] = {}
        """By id, what the user wrote."""
        self.left_out: dict[str, Problem] = {}

    def id_of(self, model: Model) -> str:
        if model.submission is None:
            name = self._client.record(model.source)["submission_id"]
        elif same := [name for known, name in self._known if known.submission == model.submission]:
            name = same[0]
        elif found := self._client.find(fields := with_stored_dataset(self._client, model.submission)):
            say(f"{model.source} is live already, as {(name := found)}")
            tags = fields.get("tags")
            if tags and not tags.items() <= (self._client.record(name)["tags"] or {}).items():
                say(f"{name} keeps the tags that it was submitted with.")
        else:
            self.new.append(name := self._client.submit(fields))
            say(f"Submitted {model.source} as {name}")
        self._known.append((model, name))
        self.sources.setdefault(name, model.source)
        return name

    def wait_for_upload(self, name: str) -> None:
        """Only then is it known whether a judge is a scorer or a chat model."""

        def is_over(record: Record) -> bool:
            return record["model_kind"] is not None or record["status"] != "pending"

        if error := failure_of(follow(self._client, name, is_over), "deployed"):
            raise error

    def leave_out_ended(self, names: list[str]) -> bool:
        """Whether there was one more to leave out."""
        before = len(self.left_out)
        for name in (name for name in names if name not in self.left_out):
            record = self._client.record(name)
            error = failure_of(record, "evaluated")
            if record["model_kind"] == "scorer":
                error = ModelyardError("not_a_chat_model", f"{name} is a scorer.", "Name it with --judge.")
            if error:
                self.left_out[name] = Problem(code=error.code, message=error.message, hint=error.hint)
                say(f"Leaving out {self.sources[name]} ({error.code}): {error.message} {error.hint}".strip())
        return len(self.left_out) > before

    def withdraw_pending(self) -> None:
        """Nobody waits for them any more. Those that are deployed stay, and a second try finds them."""
        for name in self.new:
            if self._client.record(name)["status"] == "pending":
                self._client.teardown(name, "its evaluation was given up", force=True)
