"""A format is one file and a registration."""

import numpy as np
import pytest
import torch

import truetune
from tests.helpers.notices import said_notices
from tests.helpers.tiny import sft_rows
from truetune.cli.main import main
from truetune.exporting.formats import FORMATS
from truetune.exporting.writer import Format, Writer
from truetune.model.weights.lazy import value_of
from truetune.model.writing.writer import weights_of


class ArrayWriter(Writer):
    def write(self, merged, folder):
        file = folder / "model.npz"
        np.savez(file, **{name: value_of(weight).numpy() for name, weight in weights_of(merged.model).items()})
        return merged.with_weights({name: torch.from_numpy(values) for name, values in np.load(file).items()}).model


def test_a_registered_format_is_listed_written_and_measured(tiny_llama, tmp_path, monkeypatch, capsys):
    arrays = Format(name="npz", summary="arrays", writer=ArrayWriter, dtypes=("fp32",))
    monkeypatch.setitem(FORMATS, arrays.name, arrays)
    assert main(["export", "--help"]) == 0
    assert "npz: arrays" in " ".join(capsys.readouterr().out.split())

    run = truetune.train(model=tiny_llama, data=sft_rows(2), output_dir=tmp_path / "run").output_dir
    with said_notices() as said:
        result = truetune.export(run, tmp_path / "arrays", "npz")
    assert result.files == ("README.md", "model.npz")
    assert "## Use" in (run / "README.md").read_text() and "## Use" not in (result.path / "README.md").read_text()
    assert result.drift.kl == pytest.approx(0, abs=1e-6)
    assert any("no chat template" in line for line in said)


def test_the_page_offers_it(monkeypatch):
    pytest.importorskip("gradio")
    from truetune.web import exports

    monkeypatch.setitem(FORMATS, "npz", Format(name="npz", summary="arrays", writer=ArrayWriter, dtypes=("fp32",)))
    assert exports.Form("arrays", "npz") in exports._export_forms()
