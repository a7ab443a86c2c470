"""The formats that an export can have. Each is a file here and a line in `FORMATS`. Nothing here imports torch."""

from truetune.exporting.formats.gguf import GGUF, GGUF_ADAPTER
from truetune.exporting.formats.merged import MERGED

FORMATS = {each.name: each for each in (MERGED, GGUF, GGUF_ADAPTER)}
