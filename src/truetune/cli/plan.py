"""truetune plan"""

from truetune import api, console
from truetune.cli.options import settings_from_flags


def main(arguments: list[str]) -> int:
    plan = api.plan(settings_from_flags(arguments, "plan", "Memory, steps and tokens, with no weights downloaded."))
    console.result(console.table(plan.lines()))
    if plan.advice:
        console.result("\n".join(["", "What would fit:", *(f"  {change}" for change in plan.advice)]))
    return 0
