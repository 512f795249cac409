"""Chromium, driven by Playwright, and told to reach nothing but the page that it is given."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def chromium():
    program = os.environ.get("MODELYARD_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("there is no chromium on PATH, and MODELYARD_TEST_CHROMIUM names none")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_QUIET, _ONLY_LOOPBACK])


@contextmanager
def tab(browser, url, **options):
    """Of a visitor of its own. `page.complaints` has what the console said, and has to be empty at the end."""
    with browser.new_context(base_url=url, **options) as context:
        page = context.new_page()
        page.complaints = []
        page.on("console", lambda line: line.type in ("error", "warning") and page.complaints.append(line.text))
        page.on("pageerror", lambda error: page.complaints.append(str(error)))
        page.on("dialog", lambda dialog: page.complaints.append(f"a dialog: {dialog.message}") or dialog.dismiss())
        yield page
        assert page.complaints == []
