"""Settings files. Values stay as they were typed until each setting's own type reads them."""

import re
from pathlib import Path
from typing import Any

import yaml

from truetune.errors import InputError

_LARGEST = 1 << 20  # bytes in a file, and values once its aliases are written out
_PADDING = "\ufeff\x1a\x00"  # which some editors and copies leave at a file's ends
_CAUSES = {
    rb"^```": "Remove the ``` lines around the settings.",
    rb"^ *\t": "Indent with spaces, and not with tabs.",
    rb"(^ *|:|-)\xc2\xa0": "The file has non-breaking spaces. Replace them with plain ones.",
}


class _Loader(yaml.SafeLoader):
    """YAML with JSON's scalars: `no` and `2026-01-01` stay text, and `1e-5` is a number."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def check_printable(self, data: str) -> None:
        super().check_printable(data.rstrip(_PADDING))

    def get_single_node(self) -> yaml.Node | None:
        self.buffer = self.buffer.strip(_PADDING) + "\0"
        root = super().get_single_node()
        nodes = [root]  # it grows as it is walked, with each alias written out
        for node in nodes:
            if len(nodes) > _LARGEST:
                raise yaml.MarkedYAMLError(problem="an alias stands for itself, or for too many values")
            if isinstance(node, yaml.SequenceNode):
                nodes += node.value
            elif isinstance(node, yaml.MappingNode):
                firsts: dict[str, yaml.Node] = {}
                for key, value in node.value:
                    if isinstance(key, yaml.ScalarNode) and firsts.setdefault(key.value, key) is not key:
                        raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                    nodes.append(value)
        return root


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][0-9]*)",
    "float": r"-?(0|[1-9][0-9]*)?(\.[0-9]+|(?<=[0-9]))([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:merge", lambda *_: "<<")  # as a value, `<<` is text


def parse_value(name: str, text: str) -> Any:
    """Read a list or mapping that was typed on the command line, as JSON or YAML."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{name}: cannot read {text!r:.80}: {getattr(error, 'problem', 'not valid')}") from None


def read_yaml(path: str | Path) -> dict[str, Any]:
    """Read a file of `key: value` lines. A plain value is given as text, so that `1.10` can name a folder."""
    try:
        with Path(path).open("rb") as file:
            raw = file.read(_LARGEST + 1)
        if len(raw) > _LARGEST:
            raise InputError(f"{path} is too large for a settings file. Pass training data with --data.")
        is_json = Path(path).suffix.lower() == ".json"  # which may be indented with tabs, as YAML may not
        loader = _Loader(raw.replace(b"\t", b" ") if is_json else raw)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path}: expected lines of `key: value`, such as `lora_r: 16`.")
        loader.flatten_mapping(root)
        for _, value in root.value:
            if isinstance(value, yaml.ScalarNode) and not value.tag.endswith(":null"):
                value.tag = "tag:yaml.org,2002:str"
        return {str(key): value for key, value in loader.construct_document(root).items()}
    except IsADirectoryError:
        remedy = f"For the model in it, set `model={path}`. A run's own settings are its run.yaml."
        raise InputError(f"{path} is a folder, not a settings file.", remedy=remedy) from None
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        number = raw.count(b"\n", 0, error.position) + 1
        raise InputError(f"{path} line {number}: not UTF-8 text ({error.reason}). Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        if error.problem_mark:
            line = f" line {error.problem_mark.line + 1}"
        else:
            line = ""
        raise InputError(f"{path}{line}: {error.problem}.{_likely_cause(raw)}") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply for a settings file.") from None


def _likely_cause(raw: bytes) -> str:
    """Name what a file that does not parse often has, when it was pasted from a page or typed in a plain editor."""
    return next((f" {cause}" for pattern, cause in _CAUSES.items() if re.search(pattern, raw, re.MULTILINE)), "")
