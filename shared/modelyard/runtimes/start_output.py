"""Extracts from an engine's output how long it spent loading, compiling and warming up."""

import re

from modelyard.domain.submissions.cold_start import ColdStart

START_BYTES = 2**20
"""How much of the output's beginning is read."""
_SECONDS = r"(\d{1,9}\.\d+) s"
_MODEL_LOADED = re.compile(rf"Model loading took \S+ GiB memory and {_SECONDS}")
# The built-in engine has only this line, and so have vLLM's older CPU builds.
_WEIGHTS_LOADED = re.compile(rf"Loading weights took {_SECONDS}")
_WARMED_UP = re.compile(
    rf"(?:init engine \(profile, create kv cache, warmup model\)|Warming up) took {_SECONDS}"
    rf"(?: \(compilation: {_SECONDS})?"
)


def cold_start_of(output: str, fetching: float | None, total: float | None) -> ColdStart:
    # Each GPU's worker may have a line, and the slowest holds up the start.
    loading = max(map(float, _MODEL_LOADED.findall(output) or _WEIGHTS_LOADED.findall(output)), default=None)
    compiling = warming_up = None
    if line := _WARMED_UP.search(output):
        compiling = float(line[2] or 0)
        warming_up = float(line[1]) - compiling
    return ColdStart(fetching=fetching, loading=loading, compiling=compiling, warming_up=warming_up, total=total)
