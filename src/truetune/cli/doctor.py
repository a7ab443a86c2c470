"""truetune doctor: check this machine's devices and fast paths."""

from truetune import console
from truetune.cli.options import Parser
from truetune.notices import recorded_notices

_RECORDS_SHOWN = 5


def main(arguments: list[str]) -> int:
    parser = Parser("doctor", "Check this machine's devices and fast paths.")
    parser.option("device", "cpu, cuda, cuda:N or mps; default: a GPU, else the CPU")
    parser.switch("compile", "check compiled blocks too, which takes minutes")
    options = parser.parse(arguments)
    with console.quiet_libraries(), recorded_notices():
        from truetune.distributed.world import choose_device
        from truetune.kernels.screening.verdicts import latest_records, table
        from truetune.planning import doctor

        device = choose_device(options.device)
        console.result(console.table(doctor.machine(device)))
        for record in latest_records(_RECORDS_SHOWN):
            console.result(f"\nFrom an earlier run: {record.title}\n{table(record.verdicts)}")
        console.result(f"\nOn {device}, beside the model's own forward. Each path is added to those kept above it.")
        failures = 0
        for title, verdicts in doctor.screenings(device, options.compile):
            console.result(f"\n{title}\n{table(verdicts)}")
            failures += sum(verdict.result not in ("kept", "slower") for verdict in verdicts)
    if failures:
        console.result(f"\n{failures} failed; a run would use their reference implementations.")
        return 1
    console.result("\nAll paths agree.")
    return 0
