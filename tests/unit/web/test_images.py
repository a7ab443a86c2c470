import os
import subprocess
from unittest import mock

import pytest

import truetune
from tests.helpers.tiny import write_jsonl
from tests.helpers.vision import picture, save_vision_model
from truetune.config import build_config
from truetune.errors import InputError
from truetune.web.confine import confine
from truetune.web.folders import Folders
from truetune.web.runs import Runs
from truetune.web.views.preview import preview


def test_the_images_that_rows_name_are_held_to_the_pages_folders(tmp_path):
    work, secret = tmp_path / "work", tmp_path / "secret.png"
    folders, model = Folders(work), save_vision_model(work / "model", "gemma3")
    for file in (secret, work / "open.png", work / ".hidden.png"):
        picture(0).save(file)
    (work / "link.png").symlink_to(secret)

    def naming(image):
        data = write_jsonl(work / "rows.jsonl", [{"prompt": "a", "completion": "b", "image": image}])
        return confine(build_config(model=model, data=data), folders)

    assert "[image: open.png, 40x24, 9 tokens]" in preview(naming("open.png"), Runs(folders))
    truetune.inspect(naming(str(secret)))  # from a terminal it is allowed, and it is in the token cache now
    for name in (str(secret), secret.as_uri(), "../secret.png", "../absent.png", "link.png", ".hidden.png"):
        with pytest.raises(InputError, match=r"line 1: .* is hidden, or outside the folders"):
            preview(naming(name), Runs(folders))

    with mock.patch.object(subprocess, "Popen") as started:
        Runs(folders).queue.submit("runs/a", "")
    with mock.patch.dict(os.environ, started.call_args.kwargs["env"]), pytest.raises(InputError, match="outside"):
        truetune.train(naming(str(secret)))
