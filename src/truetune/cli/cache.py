"""truetune cache"""

from datetime import datetime

from truetune import console
from truetune.cli.options import Parser
from truetune.data.cache import eviction
from truetune.data.cache.eviction import in_words
from truetune.files import cache_dir

_KEPT = {
    "rows": "data passed from Python, until its process ends; runs of version 0.1 may name older files",
    "models": "models passed from Python, likewise",
    "kernels": "compiled kernels, never cleared",
    "hub": "lists of Hub datasets' files for working offline, never cleared",
}


def main(arguments: list[str]) -> int:
    parser = Parser("cache", "Show what the cache holds.")
    parser.switch("clear", "remove the tokenized data that no process is using")
    options, most = parser.parse(arguments), eviction.limit()
    if options.clear:
        found = eviction.entries()
        gone = [entry.size for entry in found if eviction.evict(entry)]
        stay = f" {len(found) - len(gone):,} in use or not writable, and kept." * (len(gone) < len(found))
        console.result(f"Removed {len(gone):,} of {len(found):,} token entries, {in_words(sum(gone))}.{stay}\n")
    found = eviction.entries()
    tokens = f"{in_words(sum(entry.size for entry in found))} of at most {in_words(most)} ({eviction.LIMIT_VARIABLE})"
    sizes = {name: in_words(eviction.size_of(cache_dir() / name)) for name in _KEPT}
    kept = [(name, f"{sizes[name]}: {what}") for name, what in _KEPT.items()]
    console.result(f"{cache_dir()}\n{console.table([('tokens', tokens), *kept])}")
    if found:
        lines = [
            (f"{datetime.fromtimestamp(e.used):%Y-%m-%d %H:%M}", f"{in_words(e.size):>10}  {e.source}") for e in found
        ]
        console.result(f"\nTokenized data, by last use\n{console.table(lines)}")
    return 0
