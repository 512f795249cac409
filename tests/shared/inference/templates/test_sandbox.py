"""Hostile templates, in real processes."""

import asyncio
import sys

import psutil
import pytest

from modelyard.errors import SubmissionError
from modelyard.inference.prompter import Prompter
from modelyard.inference.templates import renderers, sandbox
from tests.shared.inference.templates.samples import LENIENT, prompt_of, read_back, turns
from tests.support.waiting import eventually

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


@pytest.fixture
def prompter():
    prompter = Prompter()
    yield prompter
    prompter.close()
    assert not processes()


def processes():
    def is_renderer(child):
        try:
            return sandbox.__name__ in " ".join(child.cmdline())
        except psutil.NoSuchProcess:
            return False

    return [child for child in psutil.Process().children() if is_renderer(child) and child not in EARLIER]


EARLIER = []


@pytest.fixture(autouse=True)
def _without_the_processes_of_other_tests():
    EARLIER[:] = psutil.Process().children()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (ENDLESS, "CPU time"),
        ("{{ (9 ** (9 ** 8 + messages | length)) > 0 }}", "CPU time"),
        ("{% for a in range(30000) %}{{ a + a }}{% endfor %}{{ raise_exception('No.') }}" * 999, "CPU time"),
        pytest.param("{{ 'a' * 10 ** 9 }}", "128 MiB of memory", marks=linux),
        ("{{ 'a' * 10 ** 6 }}", "many times as long"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__.sys }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'pyproject.toml' %}", "no loader"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ '\\ud800' }}", "UnicodeEncodeError"),
        ("", "writes nothing"),
    ],
    ids=lambda value: value[:30],
)
async def test_a_hostile_template_fails_its_request_with_the_cause(prompter, monkeypatch, source, cause):
    monkeypatch.setattr(renderers, "SECONDS", 0.2 if cause == "CPU time" else 20)
    with pytest.raises(SubmissionError, match=cause) as caught:
        await prompt_of(prompter, source, turns("u:Hi"))
    assert caught.value.code == "template_failed"


async def test_many_requests_to_a_hostile_template_hold_up_no_other_and_leave_no_process(prompter, monkeypatch):
    monkeypatch.setattr(renderers, "SECONDS", 600)
    hostile = [asyncio.create_task(prompt_of(prompter, ENDLESS, turns("u:Hi"))) for _ in range(20)]
    await eventually(lambda: len(processes()) == 2)
    assert read_back((await prompt_of(prompter, LENIENT, turns("u:Hi"))).text) == ["u:Hi"]
    assert not any(one.done() for one in hostile)
    for one in hostile:
        one.cancel()
    await asyncio.wait(hostile)
    assert len(processes()) == 1


async def test_a_process_that_was_killed_while_idle_costs_no_request(prompter):
    first = await prompt_of(prompter, LENIENT, turns("u:Hi"))
    (process,) = processes()
    process.kill()
    assert await prompt_of(prompter, LENIENT, turns("u:Hi")) == first


@linux
async def test_the_process_has_no_credentials_and_can_open_no_file(prompter, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    await prompt_of(prompter, LENIENT, turns("u:Hi"))
    (process,) = processes()
    assert "HF_TOKEN" not in process.environ()
    assert (process.num_fds(), process.rlimit(psutil.RLIMIT_NOFILE)) == (3, (0, 0))


async def test_jinjas_filters_work_without_files(prompter):
    source = "{{ messages | pprint | wordwrap(9) | urlencode }}{{ 'é\\N{BULLET}' | striptags }}{{ strftime_now('%Y') }}"
    assert "é•2" in (await prompt_of(prompter, source, turns("u:Hi"))).text


async def test_only_the_most_recent_idle_processes_stay(prompter, monkeypatch):
    monkeypatch.setattr(renderers, "_IDLE", 2)
    for source in "abca":
        assert (await prompt_of(prompter, source, turns("u:Hi"))).text == source
    assert len(processes()) == 2
