"""Turns a dataset's file into the blocks that are stored. As a program, it does so from standard input to output.

The output is a line of JSON with the `Outcome`, and then a line for each block.
"""

import hashlib
import sys
from collections.abc import Iterator
from typing import IO

from pydantic import BaseModel

from modelyard.domain.evaluations.dataset import BLOCK, MAX_ROWS
from modelyard.domain.problem import Problem
from modelyard.errors import SubmissionError
from modelyard.parsing.datasets.rows import SAMPLE_HINT, Row, read_rows
from modelyard.parsing.datasets.shapes import shape
from modelyard_gateway.datasets.examples import example_of, prompt_hash

MAX_NAMED = 100


class BadLine(BaseModel):
    line: int
    message: str


class Reading(BaseModel):
    """What became of the file's rows."""

    read_as: str = ""
    duplicates: int = 0
    """Rows that were left out because an earlier one asks the same."""
    first_turn_only: int = 0
    """Rows of MT-Bench's shape whose later questions were left out."""
    bad_rows: int = 0
    bad_lines: list[BadLine] = []
    """The first hundred of the bad rows."""


class Outcome(BaseModel):
    problem: Problem | None = None
    """Why the file as a whole cannot be read."""
    reading: Reading = Reading()
    digest: str = ""
    rows: int = 0
    references: int = 0
    size: int = 0


def convert(source: IO[bytes], target: IO[bytes], filename: str) -> None:
    outcome = Outcome()
    try:
        outcome.reading.read_as, rows = read_rows(source.read(), filename)
        examples = _distinct_examples(rows, outcome)
    except SubmissionError as error:
        outcome, examples = Outcome(problem=Problem.of(error)), {}
    # The order of the hashes is a shuffle that depends on nothing but the content.
    shuffled = [examples[key] for key in sorted(examples)]
    digest = hashlib.sha256()
    for example in shuffled:
        digest.update(example)
    outcome.digest, outcome.rows, outcome.size = digest.hexdigest(), len(shuffled), sum(map(len, shuffled))
    target.write(outcome.model_dump_json().encode() + b"\n")
    for start in range(0, len(shuffled), BLOCK):
        target.write(b"[%b]\n" % b",".join(shuffled[start : start + BLOCK]))


def _distinct_examples(rows: Iterator[Row], outcome: Outcome) -> dict[bytes, bytes]:
    """Each as JSON, which takes a fraction of the memory."""
    examples: dict[bytes, bytes] = {}
    reading = outcome.reading
    for place, row in enumerate(rows, 1):
        if place > MAX_ROWS:
            message = f"A dataset may have {MAX_ROWS:,} rows, and line {row.line:,} starts one more."
            raise SubmissionError("too_large", message, SAMPLE_HINT)
        try:
            if row.problem:
                raise ValueError(row.problem)
            shaped = shape(row.value)
            example = example_of(place, shaped.fields)
        except (ValueError, RecursionError) as error:
            reading.bad_rows += 1
            if len(reading.bad_lines) < MAX_NAMED:
                cause = str(error) if isinstance(error, ValueError) else "it is nested too deeply"
                message = f"{cause[:500].removesuffix('.')}.".encode(errors="backslashreplace").decode()
                reading.bad_lines.append(BadLine(line=row.line, message=message))
            continue
        if (key := prompt_hash(example)) in examples:
            reading.duplicates += 1
        else:
            examples[key] = example.model_dump_json().encode()
            outcome.references += example.reference is not None
            reading.first_turn_only += shaped.has_later_turns
    return examples


if __name__ == "__main__":
    convert(sys.stdin.buffer, sys.stdout.buffer, sys.argv[1])
