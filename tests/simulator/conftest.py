from contextlib import closing

import pytest

from tests.simulator.build import why_not
from tests.simulator.process import Simulator


@pytest.fixture(scope="session")
def simulator():
    reason = why_not()
    if reason:
        pytest.skip(reason)
    with closing(Simulator()) as running:
        yield running
