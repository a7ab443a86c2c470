"""peft, imported after bitsandbytes, which it would otherwise import in the way that downloads a kernel."""

from contextlib import suppress

from truetune.errors import InputError
from truetune.model.quantize import import_bitsandbytes

with suppress(InputError):  # it is optional
    import_bitsandbytes()

import peft
import peft.utils.integrations

__all__ = ["peft"]
