"""What a step of the selftest found, and whether its figures pass."""

from dataclasses import dataclass, field
from typing import Literal

from modelyard.domain.engines.sizing import format_bytes
from modelyard.domain.evaluations.fidelity import USUAL_KL, kind_of_weights
from modelyard.results import ColdStart, EngineReport, Fidelity


@dataclass
class Outcome:
    step: str
    result: Literal["ok", "FAIL", "skipped"] = "ok"
    seconds: float = 0
    notes: list[str] = field(default_factory=list)
    submission_id: str | None = None
    engine: str | None = None
    """Its name and version."""
    quantization: str | None = None
    report: EngineReport | None = None
    cold_start: ColdStart | None = None
    fidelity: Fidelity | None = None

    def fail(self, note: str) -> None:
        self.result = "FAIL"
        self.notes.append(note)

    def check_figures(self) -> None:
        weights = kind_of_weights(self.quantization or "")
        if self.fidelity and weights and self.fidelity["kl_mean"] > USUAL_KL[weights]:
            self.fail(self.fidelity["summary"])
        # Main memory also holds libraries, of which no estimate is exact. On a GPU, a neighbour would run out.
        if self.report and any(device["id"] != "cpu" for device in self.report["devices"]):
            excess = (self.report["used_bytes"] or 0) - (self.report["reserved_bytes"] or 0)
            if excess > 0:
                self.fail(f"The engine uses {format_bytes(excess)} more than was reserved for it.")
