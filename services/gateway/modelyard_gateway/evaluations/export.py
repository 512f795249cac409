"""An evaluation's pairs as a file, which a spreadsheet and `leaderboard --from` can both read."""

import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, Literal

from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from modelyard_gateway.evaluations.pairs import BLOCKS_AT_ONCE, PairSide, ReplyPair, StoredPairs, blocks_for, read_each
from modelyard_gateway.http.spreadsheets import UTF8_MARK, as_csv

Format = Literal["csv", "jsonl"]
MEDIA_TYPES = {"csv": "text/csv", "jsonl": "application/jsonl"}


class ExportedPair(BaseModel):
    """The left model is the candidate, and the right one the baseline."""

    left: str
    right: str
    winner: float | None
    """The left model's share of the win."""
    group: int
    """The conversation's row in the dataset's file."""
    left_length: int | None
    right_length: int | None
    messages: list[dict[str, Any]]
    reference: str | None
    left_reply: str
    right_reply: str
    left_error: str | None
    right_error: str | None
    left_score: float | None
    right_score: float | None
    left_bits_per_byte: float | None
    right_bits_per_byte: float | None
    as_first: float | None
    as_second: float | None


async def export_pairs(stored: StoredPairs, model: str | None, file_format: Format, is_all: bool) -> StreamingResponse:
    """Of one candidate or of all. Pairs without a verdict are no battles, so they come only with `is_all`."""
    first = stored.candidate(model)
    # Once the response has begun, it can no longer say that the replies are gone.
    await stored.replies(first, 0)
    name = f"{stored.evaluation.evaluation_id}.{file_format}"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    is_alone = first == stored.evaluation.baseline
    parts = _parts(stored, list(stored.counts) if model is None else [model], file_format, is_all or is_alone)
    return StreamingResponse(parts, headers=headers, media_type=MEDIA_TYPES[file_format])


async def _parts(stored: StoredPairs, models: list[str], file_format: Format, is_all: bool) -> AsyncIterator[str]:
    if file_format == "csv":
        yield UTF8_MARK + as_csv([ExportedPair.model_fields])
    # The reference's likelihood does not depend on the replies, so there is no length to control for.
    with_lengths = stored.evaluation.judge.kind != "likelihood"
    for model in models:
        blocks = blocks_for(stored.counts[model])
        for start in blocks[::BLOCKS_AT_ONCE]:
            read = await read_each(partial(stored.block, model), blocks[start : start + BLOCKS_AT_ONCE])
            rows = [_row(pair, with_lengths) for block in read for pair in block if is_all or pair.share is not None]
            if file_format == "csv":
                yield as_csv(map(_cells, rows))
            else:
                yield "".join(f"{row.model_dump_json()}\n" for row in rows)


def _row(pair: ReplyPair, with_lengths: bool) -> ExportedPair:
    def length(side: PairSide) -> int | None:
        return len(side.reply.text.strip()) if with_lengths and side.reply.error is None else None

    left, right = pair.candidate, pair.baseline
    return ExportedPair(
        left=left.model,
        right=right.model,
        winner=pair.share,
        group=pair.row,
        left_length=length(left),
        right_length=length(right),
        messages=pair.messages,
        reference=pair.reference,
        left_reply=left.reply.text,
        right_reply=right.reply.text,
        left_error=left.reply.error,
        right_error=right.reply.error,
        left_score=left.score,
        right_score=right.score,
        left_bits_per_byte=left.bits_per_byte,
        right_bits_per_byte=right.bits_per_byte,
        as_first=pair.verdict.as_first if pair.verdict else None,
        as_second=pair.verdict.as_second if pair.verdict else None,
    )


def _cells(row: ExportedPair) -> list[object]:
    return list((dict(row) | {"messages": json.dumps(row.messages, ensure_ascii=False)}).values())
