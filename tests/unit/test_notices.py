import ast
import inspect
import logging
import pickle
import re
import threading
from pathlib import Path

import pytest

import truetune
from truetune import console
from truetune.config import FIELDS
from truetune.errors import InputError
from truetune.notices import LOGGER, Notice, as_flag, as_keyword, as_yaml, notice, recorded_notices, worded_as_flags

SLOW = Notice("slow", "The row says `max_length`.", remedy="Set `precision=fp16`, `fsdp=true` or `lora_r=8`.")


@pytest.mark.parametrize(
    ("wording", "remedy"),
    [
        (as_flag, "Set --precision fp16, --fsdp or --lora_r 8."),
        (as_keyword, 'Set precision="fp16", fsdp=True or lora_r=8.'),
        (as_yaml, "Set “precision: fp16”, “fsdp: true” or “lora_r: 8”."),
    ],
)
def test_each_front_end_words_the_remedy_and_leaves_the_text(wording, remedy):
    assert SLOW.worded(wording) == f"The row says `max_length`. {remedy}"


def test_a_notice_knows_its_settings_and_survives_storage():
    assert SLOW.settings == ("precision", "fsdp", "lora_r")
    assert Notice.from_json(SLOW.to_json()) == SLOW


def test_the_command_line_gets_flags_and_python_keywords(capsys):
    with worded_as_flags():
        notice("cut", "100% are cut\x1b.", remedy="Raise `max_length`.")
    notice("cut", "Cut.", remedy="Raise `max_length`.")
    assert capsys.readouterr().err == "note: 100% are cut\\x1b. Raise --max_length.\nnote: Cut. Raise max_length.\n"


def test_a_notice_is_said_once_and_recorded_even_if_the_log_is_off(capsys):
    LOGGER.setLevel(logging.ERROR)
    try:
        with recorded_notices() as heard:
            notice("cut", "Cut.")
            notice("cut", "Cut.")
    finally:
        LOGGER.setLevel(logging.WARNING)
    assert heard == [Notice("cut", "Cut.")]
    assert capsys.readouterr().err == ""


def test_a_thread_that_records_keeps_its_notices():
    def other():
        with recorded_notices():
            notice("other", "Another's.")

    with recorded_notices() as heard:
        for work in (other, lambda: notice("helper", "A helper thread's.")):
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
    assert [record.code for record in heard] == ["helper"]


def test_quiet_libraries_hides_only_the_libraries(caplog):
    from transformers.utils import logging as transformers_logging

    library = transformers_logging.get_logger("a_library")
    LOGGER.addHandler(caplog.handler)
    try:
        with console.quiet_libraries():
            library.warning_advice("hidden")
            logging.getLogger("my_reward").warning("mine")
            notice("cut", "Cut.")
        library.warning_advice("shown again")
    finally:
        LOGGER.removeHandler(caplog.handler)
    assert caplog.messages == ["mine", "Cut.", "shown again"]
    assert caplog.records[1].notice.code == "cut"


def test_an_error_carries_its_settings_between_processes():
    error = pickle.loads(pickle.dumps(InputError("Too long.", settings=["data"], remedy="Raise `max_length`.")))
    assert error.settings == ("data", "max_length")
    assert str(InputError.from_notice(error.notice, "rows.jsonl: ")) == "rows.jsonl: Too long. Raise max_length."


def test_every_remedy_in_the_source_names_real_settings_and_no_flag_of_ours():
    known = {
        *FIELDS,
        *inspect.signature(truetune.export).parameters,
        *inspect.signature(truetune.sweep).parameters,
        *inspect.signature(truetune.Chat.stream).parameters,
    }
    remedies = [
        (file.name, part.value)
        for file in Path(truetune.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.keyword) and node.arg == "remedy"
        for part in ast.walk(node.value)
        if isinstance(part, ast.Constant) and isinstance(part.value, str)
    ]
    assert len(remedies) > 100
    for file, remedy in remedies:
        assert set(Notice("a", "", remedy=remedy).settings) <= known, (file, remedy)
        if "truetune " not in remedy:  # a whole command keeps its flags
            assert not set(re.findall(r"--(\w+)\b(?!-)", remedy)) & set(FIELDS), (file, remedy)
