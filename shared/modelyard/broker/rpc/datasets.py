"""How an evaluator has a gateway store the bundled dataset, for a developer who has not used it yet."""

from pydantic import BaseModel

from modelyard.domain.problem import Problem

BUNDLED_SUBJECT = "modelyard_bundled_dataset"


class BundledRequest(BaseModel, frozen=True):
    developer_uid: str


class BundledAnswer(BaseModel, frozen=True):
    problem: Problem | None = None
