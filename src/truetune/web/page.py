"""The page: its tabs and its look."""

from importlib.resources import files

import gradio as gr

from truetune.web import endpoints
from truetune.web.runs import Runs
from truetune.web.tabs.chat import ChatTab
from truetune.web.tabs.compare import CompareTab
from truetune.web.tabs.parts import Page, html
from truetune.web.tabs.setup import SetupTab
from truetune.web.tabs.share import ShareTab
from truetune.web.tabs.watch import WatchTab

_HEADER = '<header><h1>truetune</h1><p class="hint">Teach a language model with your own examples.</p></header>'


def build(runs: Runs) -> gr.Blocks:
    """Build the page and its API."""
    with gr.Blocks(title="truetune", analytics_enabled=False, fill_width=True) as blocks:
        html(_HEADER)
        page = Page(runs, blocks)
        with page.tabs:
            with page.tab("1. Set up", "setup") as tab:
                setup = SetupTab(page, tab)
            with page.tab("2. Watch", "watch") as tab:
                WatchTab(page, tab, setup)
            with page.tab("3. Chat", "chat") as tab:
                ChatTab(page, tab)
            with page.tab("4. Share", "share") as tab:
                ShareTab(page, tab)
            with page.tab("Compare runs", "compare") as tab:
                CompareTab(page, tab)
        page.go_live()
        endpoints.add(runs)
    return blocks


def theme() -> gr.themes.Base:
    """Return a theme that uses only the fonts that Gradio serves itself."""
    return gr.themes.Default(primary_hue="blue", neutral_hue="slate", radius_size="lg").set(
        body_background_fill="*neutral_50",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
        block_info_text_color="*neutral_500",
        block_title_text_color="*body_text_color",
        block_title_text_weight="500",
    )


def head() -> str:
    """Return the page's style and script. Given as `css`, Gradio would break the selectors that hold commas."""
    style = (files("truetune.web") / "page.css").read_text(encoding="utf-8")
    script = (files("truetune.web") / "page.js").read_text(encoding="utf-8")
    return f"<style>{style}</style><script>{script}</script>"
