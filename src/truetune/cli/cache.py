"""truetune cache: show what the cache holds, and clear it."""

from datetime import datetime

from truetune import console
from truetune.cli.options import Parser
from truetune.data.cache import eviction
from truetune.data.cache.eviction import JUDGE_REPLIES, in_words
from truetune.files import cache_dir, remove

_KEPT = {
    "rows": "data passed from Python, until its process ends; runs of version 0.1 may name older files",
    "models": "models passed from Python, likewise",
    "kernels": "compiled kernels, never cleared",
    "checks": "results of start-up checks and of screening, for this code and machine",
    JUDGE_REPLIES: "what judges have replied",
    "storage": "local copies of URLs, which can be removed while no run uses them",
    "hub": "lists of Hub datasets' files for working offline, never cleared",
}


def main(arguments: list[str]) -> int:
    parser = Parser("cache", "Show what the cache holds.")
    parser.switch("clear", "remove the tokenized data that no process is using, and judges' replies")
    options = parser.parse(arguments)
    limit = eviction.limit()
    if options.clear:
        _clear()
    entries = eviction.entries()
    used = in_words(sum(entry.size for entry in entries))
    lines = [("tokens", f"{used} of at most {in_words(limit)} ({eviction.LIMIT_VARIABLE})")]
    for name, what in _KEPT.items():
        lines.append((name, f"{in_words(eviction.size_of(cache_dir() / name))}: {what}"))
    console.result(f"{cache_dir()}\n{console.table(lines)}")
    if entries:
        console.result(f"\nTokenized data, by last use\n{console.table([_line(entry) for entry in entries])}")
    return 0


def _clear() -> None:
    remove(cache_dir() / JUDGE_REPLIES)
    entries = eviction.entries()
    freed = [entry.size for entry in entries if eviction.evict(entry)]
    text = f"Removed {len(freed):,} of {len(entries):,} token entries, {in_words(sum(freed))}."
    if len(freed) < len(entries):
        text += f" {len(entries) - len(freed):,} in use or not writable, and kept."
    console.result(f"{text}\n")


def _line(entry: eviction.Entry) -> tuple[str, str]:
    return f"{datetime.fromtimestamp(entry.used):%Y-%m-%d %H:%M}", f"{in_words(entry.size):>10}  {entry.source}"
