"""Patches of other libraries leave their results as they were."""

import subprocess
import sys

PROGRAM = """
from transformers.utils import import_utils
from truetune.compat import scan_models_once

scan = import_utils.create_import_structure_from_path
scan_models_once()
scans = scan.cache_info().misses
import transformers.models

assert scan.cache_info().misses == scans
found = {name: set(objects) for name, objects in transformers.models._import_structure.items()}
structure = import_utils.define_import_structure(transformers.models.__file__)
expected = {}
for modules in structure.values():
    for name, objects in modules.items():
        expected.setdefault(name, set()).update(objects)
assert scan.cache_info().misses > scans and found == expected and len(found) > 100
"""


def test_transformers_models_are_scanned_once_and_all_found():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
