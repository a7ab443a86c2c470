"""`python -m truetune.distributed.launch` keeps the store at TRUETUNE_RENDEZVOUS, until it is stopped."""

import signal
import sys
from contextlib import suppress

from truetune.distributed.launch.cluster import RENDEZVOUS, outside_address
from truetune.distributed.launch.launcher import open_store
from truetune.errors import InputError


def main() -> None:
    try:
        host, port = outside_address()
        _store, _ = open_store(host, port)
    except InputError as error:
        sys.exit(f"error: {error}")
    except (OSError, OverflowError) as error:
        sys.exit(f"error: {RENDEZVOUS} must name this machine and a free port: {error}")
    print(f"Machines can meet at {host}:{port}, for one run at a time.", flush=True)
    with suppress(KeyboardInterrupt):
        signal.pause()


if __name__ == "__main__":
    main()
