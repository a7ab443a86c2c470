import pytest

from truetune.notices import worded_as_flags


@pytest.fixture(autouse=True)
def remedies_as_the_command_line_words_them():
    with worded_as_flags():
        yield
