"""The reference pages name everything that the code has, and whatever points into the manual finds its target."""

import ast
import re

from modelyard import Client
from modelyard.domain.submissions.events import _FIELD_VERSIONS, EVENTS
from modelyard.domain.submissions.record import Record
from modelyard.domain.submissions.submission import GenerationParams, Submission
from modelyard.parsing.submissions import SubmitRequest
from modelyard_gateway.service import build_app
from tests.support import asyncapi, results_module, settings_page
from tests.support.stack import REPOSITORY

DOCS = REPOSITORY / "docs" / "reference"
SOURCES = ("Makefile", ".ci", ".github", "benchmarks", "cli", "examples", "infra", "services", "shared", "tests")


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
    assert codes - quoted((DOCS / "errors.md").read_text()) == set()


def test_every_event_is_listed_with_its_fields():
    lines = (DOCS / "events.md").read_text().splitlines()
    for name, event in EVENTS.items():
        row = next(line for line in lines if line.startswith(f"| `{name}` |"))
        assert set(event.model_fields) - set(Submission.model_fields) - quoted(row) == {"schema_version"}


def test_every_field_of_a_submission_and_a_record_is_listed():
    fields = {*SubmitRequest.model_fields, *GenerationParams.model_fields, *Record.model_fields}
    assert fields - quoted((DOCS / "submissions.md").read_text()) == set()


def test_every_field_that_needs_a_later_version_is_listed():
    section = (DOCS / "events.md").read_text().split("\n## Versions\n")[1].split("\n## ")[0]
    assert set(_FIELD_VERSIONS) - quoted(section) == set()


def test_every_method_of_the_client_is_listed():
    methods = {name for name, value in vars(Client).items() if callable(value) and not name.startswith("_")}
    assert len(methods) > 50
    assert methods - quoted((DOCS / "api.md").read_text()) == set()


def test_every_route_is_listed():
    paths = build_app(None).openapi()["paths"]
    routes = {f"{method.upper()} {path.replace('submission_id', 'id')}" for path in paths for method in paths[path]}
    assert routes - quoted((DOCS / "api.md").read_text()) == set()


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(file, anchor):
    return file.exists() and (not anchor or anchor in anchors_of(file))


def test_links_between_pages_lead_to_a_file_and_its_heading():
    links = [
        (page.parent / target if target else page, anchor, page.name)
        for page in (*REPOSITORY.glob("*.md"), *DOCS.parent.rglob("*.md"))
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    ]
    assert any(anchor for _, anchor, _ in links)
    assert [(file, anchor, page) for file, anchor, page in links if not leads_somewhere(file, anchor)] == []


def test_pages_that_hints_and_comments_name_exist():
    named = [
        (path, anchor, file.name)
        for source in SOURCES
        for file in (REPOSITORY / source, *(REPOSITORY / source).rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
        for path, anchor in re.findall(r"(?<![\w/])(docs/[\w/-]+\.md)#?([\w-]*)", file.read_text(errors="replace"))
    ]
    assert named
    assert [(path, file) for path, anchor, file in named if not leads_somewhere(REPOSITORY / path, anchor)] == []
