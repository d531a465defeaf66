"""The Chromium on PATH, headless, and kept from looking up any host."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

PATH = shutil.which("chromium")
_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync",
          "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]  # fmt: skip


@contextmanager
def launched():
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=PATH, args=_FLAGS)) as own:
        yield own
