"""The reference pages name everything that the code has."""

import ast
import re

from modelyard.domain.submissions.events import EVENTS
from modelyard.domain.submissions.record import Record
from modelyard.domain.submissions.submission import GenerationParams, Submission
from modelyard.parsing.submissions import SubmitRequest
from modelyard_gateway.service import build_app
from tests.support import asyncapi, results_module, settings_page
from tests.support.stack import REPOSITORY

DOCS = REPOSITORY / "docs" / "reference"


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def test_the_settings_page_is_current():
    assert (DOCS / "settings.md").read_text() == settings_page.page(), "run `make docs`"


def test_the_asyncapi_document_is_current():
    assert (DOCS / "asyncapi.json").read_text() == asyncapi.document(), "run `make docs`"


def test_the_clients_types_are_current():
    assert (REPOSITORY / "shared/modelyard/results.py").read_text() == results_module.module(), "run `make docs`"


def test_every_error_code_is_listed():
    codes = {
        call.args[0].value
        for folder in ("shared", "services", "cli")
        for file in (REPOSITORY / folder).rglob("*.py")
        if "modelyard_engine" not in file.parts
        for call in ast.walk(ast.parse(file.read_text()))
        if isinstance(call, ast.Call) and re.search("Error$|^Refusal$", getattr(call.func, "id", ""))
        if len(call.args) > 1 and isinstance(call.args[0], ast.Constant)
    }
    assert len(codes) > 50
    assert codes - quoted((DOCS / "errors.md").read_text() + (DOCS / "models.md").read_text()) == set()


def test_every_event_is_listed_with_its_fields():
    lines = (DOCS / "events.md").read_text().splitlines()
    for name, event in EVENTS.items():
        row = next(line for line in lines if line.startswith(f"| `{name}` |"))
        assert set(event.model_fields) - set(Submission.model_fields) - quoted(row) == {"schema_version"}


def test_every_field_of_a_submission_and_a_record_is_listed():
    fields = {*SubmitRequest.model_fields, *GenerationParams.model_fields, *Record.model_fields}
    assert fields - quoted((DOCS / "submissions.md").read_text()) == set()


def test_every_route_is_listed():
    paths = build_app(None).openapi()["paths"]
    routes = {f"{method.upper()} {path.replace('submission_id', 'id')}" for path in paths for method in paths[path]}
    assert routes - quoted((DOCS / "api.md").read_text()) == set()


def test_links_between_pages_lead_somewhere():
    links = [
        page.parent / target
        for page in (*REPOSITORY.glob("*.md"), *DOCS.parent.rglob("*.md"))
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
