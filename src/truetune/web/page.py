"""The page: its tabs and its look."""

from importlib.resources import files

import gradio as gr

from truetune.web import endpoints
from truetune.web.runs import Runs
from truetune.web.tabs.chat import ChatTab
from truetune.web.tabs.parts import Page, html
from truetune.web.tabs.setup import SetupTab
from truetune.web.tabs.share import ShareTab
from truetune.web.tabs.watch import CompareTab, WatchTab

_HEADER = '<header><h1>truetune</h1><p class="hint">Teach a language model with your own examples.</p></header>'


def build(runs: Runs) -> gr.Blocks:
    with gr.Blocks(title="truetune", analytics_enabled=False, fill_width=True) as blocks:
        html(_HEADER)
        selected = gr.State()
        with gr.Tabs() as tabs:
            page = Page(runs, blocks, tabs, selected)
            with gr.Tab("1. Set up", id="setup"):
                setup = SetupTab(page)
            with gr.Tab("2. Watch", id="watch") as tab:
                WatchTab(page, tab, setup)
            with gr.Tab("3. Chat", id="chat") as tab:
                ChatTab(page, tab)
            with gr.Tab("4. Share", id="share") as tab:
                ShareTab(page, tab)
            with gr.Tab("Compare runs", id="compare") as tab:
                CompareTab(page, tab)
        endpoints.add(runs)
    return blocks


def theme() -> gr.themes.Base:
    """With the fonts that Gradio serves itself."""
    return gr.themes.Default(primary_hue="blue", neutral_hue="slate", radius_size="lg").set(
        body_background_fill="*neutral_50",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
        block_info_text_color="*neutral_500",
        block_title_text_color="*body_text_color",
        block_title_text_weight="500",
    )


def style() -> str:
    """For the document's head: Gradio rewrites what it is given as `css`, and breaks selectors that hold commas."""
    return f"<style>{(files('truetune.web') / 'page.css').read_text(encoding='utf-8')}</style>"
