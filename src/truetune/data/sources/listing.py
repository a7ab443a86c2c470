"""Account for the files of a folder or repository: each is read, or named with the reason why it is not."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from truetune.data.sources.formats.readers import format_named
from truetune.data.sources.splits import in_number_order
from truetune.data.wording import listed
from truetune.notices import notice

_SIDE_FILE = re.compile(
    r"(readme|licen[cs]e|notice|changelog)(\.\w+)?|dataset_infos?\.json|requirements([-_]\w+)?\.txt|[._].*|~\$.*",
    re.IGNORECASE,
)


class Listing:
    """The only way to lose a file is to give a reason."""

    def __init__(self, source: str, names: Iterable[str]) -> None:
        self.names = in_number_order(names)
        self._source = source
        self._left_out: dict[str, list[str]] = {}

    def leave_out(self, reason: str, which: Callable[[str], object]) -> None:
        gone = set(filter(which, self.names))
        if gone:
            self._left_out.setdefault(reason, []).extend(name for name in self.names if name in gone)
            self.names = [name for name in self.names if name not in gone]

    def keep(self, chosen: list[str], reason: str) -> None:
        kept = set(chosen)
        self.leave_out(reason, lambda name: name not in kept)
        self.names = chosen

    def keep_data_files(self) -> None:
        self.leave_out("hidden", lambda name: any(part.startswith(".") for part in Path(name).parts))
        self.leave_out("named like notes on the data", lambda name: any(map(_SIDE_FILE.fullmatch, Path(name).parts)))
        self.leave_out("of no known format", lambda name: not format_named(Path(name)))
        if self.formats() != {"xlsx": len(self.names)}:
            self.leave_out("workbooks beside other data", lambda name: format_named(Path(name)) == "xlsx")

    def keep_one_format(self) -> None:
        """Keep the files of the commonest format, as on the Hub. Text files beside rows are notes, however many."""
        counts = self.formats()
        best = max(
            counts, key=lambda name: (name != "text", counts[name], name == "parquet", name == "json"), default=""
        )
        self.leave_out(f"not {best}, as the rest is", lambda name: format_named(Path(name)) != best)

    def formats(self) -> Counter[str | None]:
        return Counter(format_named(Path(name)) for name in self.names)

    def close(self) -> list[str]:
        """Say what is left out, and return the rest."""
        for reason, names in self._left_out.items():
            notice("files_not_read", f"Not read in {self._source} ({reason}): {listed(names)}.")
        formats = self.formats()
        if len(formats) > 1 and "text" in formats:
            texts = [name for name in self.names if format_named(Path(name)) == "text"]
            notice(
                "files_as_documents",
                f"Beside the rows in {self._source}, these are read as documents: {listed(texts)}.",
            )
        return self.names
