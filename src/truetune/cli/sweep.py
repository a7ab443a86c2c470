"""truetune sweep: search for the best values of some settings."""

from truetune import console
from truetune.cli.options import SettingsParser
from truetune.errors import InputError


def main(arguments: list[str]) -> int:
    parser = SettingsParser("sweep", "Train many times with other values, and name the best run. It resumes.")
    parser.pairs("over", "what to vary: ranges as learning_rate=1e-5..1e-3, and choices as lora_r=8,32")
    parser.option("trials", "how many runs in all. Default: 12.", type=int, default=12, metavar="N")
    parser.option("metric", "what ranks them, such as eval_accuracy. Default: the reward, or the objective's own.")
    parser.option("parallel", "trials at a time. Default: as many as the GPUs hold.", type=int, metavar="N")
    parser.switch("prune", "stop a trial that is behind the median of those before it. Default: true.", default=True)
    options = parser.parse(arguments)
    if not options.over:
        raise InputError("Say what to vary, as in --over learning_rate=1e-5..1e-3 lora_r=8,32.")

    from truetune.sweeps.command import sweep

    result = sweep(
        options.file,
        over=options.over,
        trials=options.trials,
        metric=options.metric,
        parallel=options.parallel,
        prune=options.prune,
        **options.settings,
    )
    console.result("\n".join(result.conclusion))
    console.result(console.table([("best run", str(result.best)), ("report", str(result.output_dir / "report.html"))]))
    return 0
