"""The names of the classes that a Hugging Face dataset stores as numbers.

Features are as `datasets.Features.to_dict` gives them, which is also how Arrow and Parquet files keep them.
"""

import json
from collections.abc import Mapping
from typing import Any

from truetune.data.schemas.rows import ClassIndex

Features = Mapping[str, Any]


def labelled_columns(features: Features) -> dict[str, Any]:
    """Return the features of the columns that have a `ClassLabel`, at any depth."""
    return {name: feature for name, feature in features.items() if '"ClassLabel"' in json.dumps(feature, default=str)}


def features_in_metadata(metadata: Mapping[bytes, bytes] | None) -> Features:
    """Return the features that `datasets` has written into an Arrow schema, if it has."""
    stored = json.loads((metadata or {}).get(b"huggingface", b"{}"))
    return stored.get("info", {}).get("features") or {}


def features_in_card(entries: list[dict[str, Any]]) -> Features:
    """Convert the list of features that a dataset's card has under `dataset_info`."""
    return {entry["name"]: _feature_in_card(entry) for entry in entries}


def _feature_in_card(entry: object) -> Any:
    if isinstance(entry, list):
        return features_in_card(entry)
    if not isinstance(entry, dict):
        return None
    if "class_label" in entry:
        names = entry["class_label"].get("names") or []
        if isinstance(names, dict):
            names = [names[index] for index in sorted(names, key=int)]
        return {"_type": "ClassLabel", "names": [str(name) for name in names]}
    return _feature_in_card(next((entry[key] for key in ("dtype", "list", "sequence", "struct") if key in entry), None))


def with_class_names(row: object, features: Features) -> Any:
    """Give each class in a row its name. `features` are those that `labelled_columns` keeps."""
    if not features or not isinstance(row, dict):
        return row
    return row | {name: _named(row[name], features[name], False) for name in features.keys() & row.keys()}


def _named(value: object, feature: object, in_object: bool) -> Any:
    """A column's own class stays a number for a reward to read. Inside an object, such as a role, it is its name."""
    if isinstance(feature, list):
        return _named(value, feature[0], in_object)
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_named(item, feature, in_object) for item in value]
    kind = feature.get("_type")
    if kind in ("Sequence", "List", "LargeList"):
        return _named(value, feature["feature"], in_object)
    if kind == "ClassLabel" and type(value) is int:
        names = feature["names"]
        name = str(names[value]) if 0 <= value < len(names) else ""  # -1 marks a row with no label
        if in_object:
            return name
        return ClassIndex.named(value, name)
    if isinstance(value, dict) and not isinstance(kind, str):
        named = value.copy()
        for key in feature.keys() & value.keys():
            named[key] = _named(value[key], feature[key], True)
        return named
    return value
