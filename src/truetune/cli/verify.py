"""truetune verify: whether an endpoint behaves as a run."""

import json

from truetune import console
from truetune.cli.options import Parser


def main(arguments: list[str]) -> int:
    options = vars(_parser().parse(arguments))
    as_json = options.pop("json")
    from truetune.exporting.verification.command import verify

    result = verify(**options)
    if as_json:
        console.result(json.dumps(result.to_json()))
    else:
        console.result(f"{console.table(result.lines())}\n\n{result.summary()}")
    return 0 if result.passed else 1


def _parser() -> Parser:
    parser = Parser(
        "verify", "Send a run's own prompts to an endpoint, and name the first thing that differs (exit 1)."
    )
    number = {"type": int, "metavar": "N"}
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a finished run, a model's or adapter's folder, or a Hub id")
    parser.option("url", "an OpenAI-compatible endpoint, such as http://127.0.0.1:8080/v1", required=True)
    parser.option("model", "the model's name at the endpoint, if it has several", metavar="NAME")
    parser.option("data", "rows to take the prompts from (default: the run's own)", metavar="FILE")
    parser.option("prompts", "how many to send, and as many again with tools (default: 8)", default=8, **number)
    parser.option("max_new_tokens", "the longest answer to ask for (default: 256)", default=256, **number)
    parser.option("dtype", "the type of the endpoint's weights, if it does not tell (default: 16 bits)")
    parser.option("quantize", "their scheme, if it does not tell: w4a16, w8a8, fp8 or nvfp4", metavar="SCHEME")
    parser.switch("json", "print the result as JSON")
    parser.switch("trust_remote_code", "run code that comes with the model")
    return parser
