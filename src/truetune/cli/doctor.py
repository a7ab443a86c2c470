"""truetune doctor"""

from itertools import groupby

from truetune import console
from truetune.cli.options import Parser


def main(arguments: list[str]) -> int:
    parser = Parser("doctor", "Check this machine's devices and fast paths.")
    parser.option("device", "cpu, cuda, cuda:N or mps; default: a GPU, else the CPU")
    parser.switch("compile", "check compiled blocks too, which takes minutes")
    options = parser.parse(arguments)
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.distributed.world import choose_device
        from truetune.planning import doctor

        device = choose_device(options.device)
        console.result(console.table(doctor.machine()))
        console.result(f"\nOn {device}, beside the model's own forward, in log-probs and gradients:")
        failures = 0
        for trial, results in groupby(doctor.trials(device, options.compile), key=lambda result: result[0]):
            faults = {path: fault for _, path, fault in results}
            console.result(f"  {trial:<22} ok: {', '.join(path for path, fault in faults.items() if not fault)}")
            for path in (path for path, fault in faults.items() if fault):
                console.result(f"  {trial:<22} FAILED: {path}: {faults[path]}")
                failures += 1
    console.result(f"\n{failures} failed; a run would use their slower twins." if failures else "\nAll paths agree.")
    return int(failures > 0)
