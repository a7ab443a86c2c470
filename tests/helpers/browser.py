"""A real browser, and what a user does in it."""

import re
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

PATIENCE = 120_000  # milliseconds; the machine may be busy


@contextmanager
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE)
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield chromium
        chromium.close()


@contextmanager
def opened(chromium, address, credentials=None):
    """A page at `address`. In the end, it must have had no script error, and have asked no other host."""
    requests, errors = [], []
    page = chromium.new_page(http_credentials=credentials, reduced_motion="reduce")
    page.set_default_timeout(PATIENCE)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(str(error)))
    # The page's policy would block a request to another host before it is made, and say so here.
    page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    page.goto(address)
    yield page
    page.close()
    assert {urlsplit(url).netloc for url in requests if url.startswith(("http", "ws"))} == {urlsplit(address).netloc}
    assert not errors


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def fill(page, label, value):
    page.get_by_label(re.compile(rf"^\s*{label}\b")).locator("visible=true").first.fill(value)


def choose(page, box, name):
    page.locator(f"{box} input").click()
    press(page, name, "option")


@contextmanager
def on_a_phone(page):
    before = page.viewport_size
    page.set_viewport_size({"width": 390, "height": 800})
    yield
    page.set_viewport_size(before)
