import pytest
import yaml

from tests.helpers.notices import said_notices
from truetune.settings import build_settings


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Settings from a config's keys, saved as config.yaml in the current folder. `read.said` has the notices."""
    monkeypatch.chdir(tmp_path)

    def read(config, **flags):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        with said_notices() as read.said:
            return build_settings("config.yaml", **flags)

    return read
