"""truetune plan"""

from truetune import api, console
from truetune.cli.options import SettingsParser


def main(arguments: list[str]) -> int:
    options = SettingsParser("plan", "Memory, steps and tokens, with no weights downloaded.").parse(arguments)
    plan = api.plan(options.file, **options.settings)
    console.result(console.table(plan.lines()))
    if plan.advice:
        console.result("\n".join(["", "What would fit:", *(f"  {change}" for change in plan.advice)]))
    return 0
