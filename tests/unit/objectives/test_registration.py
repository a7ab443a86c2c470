"""An objective is one file and one line in the register, so no other code may know it by name or by class."""

import ast
from pathlib import Path

import truetune
from truetune.objectives import OBJECTIVES

PACKAGE = Path(truetune.__file__).parent
# Other trainers' configs name their own stages with the same words.
EXEMPT = (PACKAGE / "objectives", PACKAGE / "config/dialects")
CLASSES = {objective.__name__ for objective in OBJECTIVES.values()}


def names_an_objective(node):
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(names_an_objective, node.elts))
    if isinstance(node, ast.Attribute) and node.attr == "name":
        return names_an_objective(node.value)
    if isinstance(node, ast.Name):
        return node.id in CLASSES
    return isinstance(node, ast.Constant) and node.value in OBJECTIVES


def comparisons(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            looks_up_a_key = isinstance(node.ops[0], ast.In | ast.NotIn)  # as in: "reward" in line
            operands = node.comparators if looks_up_a_key else [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass"):
            operands = node.args[1:]
        else:
            continue
        text = ast.unparse(node)
        if any(map(names_an_objective, operands)) and "metric" not in text:  # "reward" is a metric's name too
            yield text


def test_the_search_finds_each_way_to_compare():
    planted = ["name == 'grpo'", "name in (None, 'pretrain')", "isinstance(objective, GRPO)", "name != Distill.name"]
    assert list(comparisons("\n".join([*planted, "'reward' in line"]))) == planted


def test_no_other_code_compares_an_objectives_name_or_class():
    found = [
        f"{file.relative_to(PACKAGE)}: {comparison}"
        for file in PACKAGE.rglob("*.py")
        if not any(file.is_relative_to(folder) for folder in EXEMPT)
        for comparison in comparisons(file.read_text(encoding="utf-8"))
    ]
    assert found == []
