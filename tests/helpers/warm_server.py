"""What the server that forks test workers does once, so that no worker need: the imports, and a first run."""

import gc
import importlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

gc.set_threshold(50_000, 10, 10)

_MODULES = (
    *("truetune.api", "truetune.exporting.hub", "truetune.distributed.engines.checkpoint", "truetune.distributed.fsdp"),
    *("truetune.model.lora.adapters", "torch._dynamo", "transformers.models.gpt2.modeling_gpt2"),
    *("pytest", "deepspeed", "bitsandbytes", "peft.tuners.lora.bnb"),
)


def _warm_up():
    import truetune
    from tests.helpers.tiny import no_waiting_for_the_disk, save_model, sft_rows, short_answers, write_jsonl

    short_answers().start()
    no_waiting_for_the_disk().start()
    for name in _MODULES:
        with suppress(ImportError):  # of an extra
            importlib.import_module(name)
    # The tokenizer's threads would not survive a fork.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):
        rows = write_jsonl(Path(folder, "rows.jsonl"), sft_rows(2))
        model = save_model(Path(folder, "model"))
        truetune.train(model=model, data=rows, eval_data=rows, lora_r=2, device="cpu", output_dir=f"{folder}/run")
    gc.collect()
    gc.freeze()


_warm_up()
