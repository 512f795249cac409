"""An error as data, in the form that the API and the buckets hold."""

from pydantic import BaseModel

from modelyard.errors import ModelyardError


class Problem(BaseModel, frozen=True):
    code: str
    message: str
    hint: str = ""

    @classmethod
    def of(cls, error: ModelyardError) -> "Problem":
        return cls(code=error.code, message=error.message, hint=error.hint)
