"""What tells submissions apart on a page. Pure."""

from collections.abc import Container, Sequence

from modelyard.domain.submissions.differences import among_rows
from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.record import Record
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.tags import TagFilter, tag_texts


def labels_of(records: Sequence[Record], tags: Sequence[TagFilter], without: Container[str] = ()) -> dict[str, object]:
    """The values that a list with labels.html needs."""
    differing = among_rows([record.model_dump(mode="json") for record in records], without)
    return {"differing": differing, "tag_filters": list(map(str, tags))}


def caption_of(state: State) -> str:
    """One line for a choice among models."""
    if (submitted := state.get(Submitted)) is None:
        return ""
    return " · ".join(filter(None, (submitted.model_name, submitted.model_repo, *tag_texts(submitted.tags))))
