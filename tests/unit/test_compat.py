"""Patches of other libraries leave their results as they were."""

import subprocess
import sys

from truetune import compat

SCAN = """
from truetune.compat import shorten_imports

shorten_imports()
from transformers.utils import import_utils

scan = import_utils.create_import_structure_from_path
scans = scan.cache_info().misses
import transformers.models

assert scan.cache_info().misses == scans
found = {name: set(objects) for name, objects in transformers.models._import_structure.items()}
import_utils.fetch__all__ = import_utils.fetch__all__.__wrapped__
scan.cache_clear()
structure = import_utils.define_import_structure(transformers.models.__file__)
expected = {}
for modules in structure.values():
    for name, objects in modules.items():
        expected.setdefault(name, set()).update(objects)
assert scan.cache_info().misses and found == expected and len(found) > 100
"""


def test_transformers_models_are_scanned_once_and_all_found():
    subprocess.run([sys.executable, "-c", SCAN], check=True)


def _package(folder, name, monkeypatch):
    (folder / name / "inner").mkdir(parents=True)
    (folder / name / "__init__.py").touch()
    (folder / name / "inner" / "__init__.py").write_text("def double(x): return 2 * x\nOTHER = 3")
    monkeypatch.syspath_prepend(folder)


def test_a_deferred_function_imports_its_module_when_called(tmp_path, monkeypatch):
    _package(tmp_path, "deferred_a", monkeypatch)
    with compat._imported_when_called("deferred_a.inner", "double"):
        from deferred_a.inner import double
    assert not {"deferred_a", "deferred_a.inner"} & sys.modules.keys()
    assert double(x=2) == 4


def test_any_other_use_of_a_deferred_module_gets_the_real_one(tmp_path, monkeypatch):
    _package(tmp_path, "deferred_b", monkeypatch)
    with compat._imported_when_called("deferred_b.inner", "double"):
        from deferred_b.inner import OTHER
    assert OTHER == 3 and sys.modules["deferred_b.inner"].__file__
