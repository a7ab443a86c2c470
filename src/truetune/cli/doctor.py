"""truetune doctor: check this machine's devices and fast paths."""

from itertools import groupby

from truetune import console
from truetune.cli.options import Parser
from truetune.notices import recorded_notices


def main(arguments: list[str]) -> int:
    parser = Parser("doctor", "Check this machine's devices and fast paths.")
    parser.option("device", "cpu, cuda, cuda:N or mps; default: a GPU, else the CPU")
    parser.switch("compile", "check compiled blocks too, which takes minutes")
    options = parser.parse(arguments)
    with console.quiet_libraries(), recorded_notices():
        from truetune.distributed.world import choose_device
        from truetune.planning import doctor

        device = choose_device(options.device)
        console.result(console.table(doctor.machine()))
        console.result(f"\nOn {device}, beside the model's own forward, in log-probs and gradients:")
        failures = 0
        for trial, results in groupby(doctor.trials(device, options.compile), key=lambda result: result[0]):
            errors = {path: error for _, path, error in results}
            failed = [path for path, error in errors.items() if error]
            console.result(f"  {trial:<22} ok: {', '.join(path for path in errors if path not in failed)}")
            for path in failed:
                console.result(f"  {trial:<22} FAILED: {path}: {errors[path]}")
            failures += len(failed)
    if failures:
        console.result(f"\n{failures} failed; a run would use their reference implementations.")
        return 1
    console.result("\nAll paths agree.")
    return 0
