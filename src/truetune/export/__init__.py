"""What is done with a finished run: merge it, write GGUF, push it, talk to it. Calling the package exports."""

import sys
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    # Python binds a subpackage to its name on import, which would hide a function called `truetune.export`.
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Export a run: see `truetune.export.command.export_run`."""
        from truetune.export.command import export_run

        return export_run(*arguments, **options)


sys.modules[__name__].__class__ = _CallablePackage
