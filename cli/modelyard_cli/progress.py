"""Shows a submission's progress: its log, and a line for each stage with its bytes, rate and time."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from modelyard import Client, ModelyardError
from modelyard.domain.engines.sizing import format_bytes
from modelyard.results import Record
from modelyard_cli.output import plain

_LINE_EVERY = 5


@dataclass
class _Step:
    activity: str
    started: float = field(default_factory=time.monotonic)
    detail: str = ""
    progress: dict[str, Any] = field(default_factory=dict)
    """The last report that had a count."""
    counted_from: float = 0
    counted_until: float = 0
    is_counting: bool = False

    def update(self, progress: dict[str, Any]) -> None:
        self.detail, self.is_counting = progress.get("detail", ""), bool(progress.get("total"))
        if not self.is_counting:
            if not self.progress:
                self.counted_from = time.monotonic()
        elif progress["done"] != self.progress.get("done"):
            self.progress, self.counted_until = progress, time.monotonic()

    @property
    def amount(self) -> str:
        if not self.progress:
            return ""
        done, total = self.progress["done"] or 0, self.progress["total"]
        if self.progress["unit"] != "bytes":
            return f"{done}/{total} {self.progress['unit']}"
        seconds = self.counted_until - (self.counted_from or self.started)
        return f"{format_bytes(done)} of {format_bytes(total)}" + (
            f", {format_bytes(done / seconds)}/s" if seconds > 0.2 else ""
        )

    def line(self, mark: str) -> str:
        parts = (f"{mark} {self.activity:<10} {time.monotonic() - self.started:5.1f} s", self.amount, self.detail)
        return plain("  ".join(filter(None, parts)))


def follow(client: Client, submission_id: str, until: Callable[[Record], bool], *, skip_logs: int = 0) -> Record:
    """Shows progress on standard error until the record satisfies `until`. Without a terminal it prints plain lines.

    The record that it returns has the whole log.
    """
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    spinner = Spinner("dots")
    step: _Step | None = None
    said, said_at, logs = "", 0.0, []
    with Live(console=console, transient=True, redirect_stdout=False, refresh_per_second=8) as live:
        for record in client.watch(submission_id):
            logs += record["logs"]
            for line in record["logs"]:
                # The cause of a failure is printed once, at the end.
                if line["sequence"] > skip_logs and line["level"] != "ERROR":
                    console.print(f"  {plain(line['entry'])}", style="dim" if line["level"] == "INFO" else "yellow")
            is_over = until(record)
            if step and (is_over or record["stage"] != step.activity):
                failed = record["status"] == "failed"
                # The wait may have timed out in the middle of a step.
                is_cut_short = record["stage"] == step.activity and not failed
                if step.activity == "scoring":
                    # Scoring may stop before its total. The log has the real count.
                    step.progress = {}
                if step.progress and not (failed or is_cut_short) and record["stage"] != "waiting":
                    step.progress["done"] = step.progress["total"]
                step.detail = ""
                if not is_cut_short and (step.activity != "queued" or time.monotonic() - step.started > 1):
                    console.print(step.line("✗" if failed else "✓"), style="red" if failed else "green")
                step = None
            if is_over:
                record["logs"] = logs
                return record
            step = step or _Step(record["stage"])
            step.update(dict(record["progress"] or {}))
            if console.is_terminal:
                live.update(_current(step, spinner))
            elif step.detail != said or (step.is_counting and time.monotonic() - said_at > _LINE_EVERY):
                if step.detail or step.is_counting:
                    console.print(step.line("…"))
                said, said_at = step.detail, time.monotonic()
    raise AssertionError("a watch has no end")


def failure_of(record: Record, goal: str) -> ModelyardError | None:
    """Why the submission will not reach the goal, if it has ended."""
    name = record["submission_id"]
    if error := record["error"]:
        return ModelyardError(error["code"], f"{name} failed at {error['stage']}. {error['message']}", error["hint"])
    if record["status"] not in ("pending", "deployed"):
        reason = record["deactivation_reason"] or record.get("teardown_reason") or ""
        return ModelyardError("not_serving", f"{name} is {record['status']}, and will not be {goal}. {reason}".strip())
    return None


def _current(step: _Step, spinner: Spinner) -> Table:
    row = Table.grid(padding=(0, 1))
    bar = ProgressBar(step.progress["total"], step.progress["done"] or 0, width=20) if step.is_counting else ""
    row.add_row(spinner, Text(step.line("").strip()), bar)
    return row
