"""truetune export: write a run as a plain model or as GGUF, or push it to the Hub."""

from truetune import console
from truetune.cli.options import Parser
from truetune.config.paths import refuse_other_urls
from truetune.core.schemes import SCHEMES
from truetune.exporting.formats import FORMATS


def main(arguments: list[str]) -> int:
    options = _parser().parse(arguments)
    refuse_other_urls(run_dir=options.run_dir, to=options.to, model=options.model)
    from truetune.exporting.command import export

    console.result(console.table(export(**vars(options)).lines()))
    return 0


def _parser() -> Parser:
    parser = Parser("export", "Write a run as a plain model or as GGUF, or push it to the Hub.")
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a finished run, a model's or adapter's folder, or a Hub id")
    parser.option("to", "a new or empty folder; without it, --push_to_hub pushes RUN_DIR as it is", metavar="DIR")
    parser.option("model", "where the run's base model is now, if it has moved", metavar="DIR")
    formats = "; ".join(f"{name}: {each.summary}" for name, each in FORMATS.items())
    parser.option("format", f"{formats} (default: %(default)s)", default="merged")
    parser.option(
        "dtype",
        "merged: fp32, bf16 or fp16 (default: the model's); gguf: f16 (default), bf16, q8_0, "
        "or one of llama.cpp's smaller types, such as q4_k_m",
    )
    parser.option("quantize", f"{', '.join(SCHEMES)} or none, for vLLM (default: the run's qat)", metavar="SCHEME")
    parser.switch(
        "dequantize",
        "merge a QLoRA adapter into the quantised values that it was trained on; false: into the original weights "
        "(default: whichever keeps more of the run's gain)",
        default=None,
    )
    parser.option("calibration_data", "rows to calibrate on (default: the run's training rows)", metavar="FILE")
    parser.option("calibration_tokens", "how many of their tokens to use; 0 rounds plainly", type=int, metavar="N")
    parser.option("device", "where to calibrate: cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.option("converter", "llama.cpp's folder, to use its own GGUF converter", metavar="DIR")
    parser.option(
        "llama_cpp", "the folder of llama.cpp's programs, for small GGUF types (default: PATH)", metavar="DIR"
    )
    parser.switch("push_to_hub", "upload the result")
    parser.option("hub_model_id", "the Hub repository (default: the run's)", metavar="OWNER/NAME")
    parser.switch("hub_private_repo", "false creates a public repository", default=True)
    parser.switch("trust_remote_code", "run code that comes with the model")
    return parser
