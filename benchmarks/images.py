"""SmolVLM learns to describe generated pictures, in truetune and in TRL at its best settings, on the CPU.

    python -m benchmarks.images            512-pixel pictures
    python -m benchmarks.images --short    256-pixel pictures, and fewer: about three minutes on two cores

Both sides train the same LoRA on the language model, on the same rows in the same order, with the tower frozen. Plain
transformers and peft then score each result on new pictures. truetune encodes a picture once and TRL in every epoch,
so the first epoch is also given alone.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from benchmarks.contenders import run_truetune
from benchmarks.measure import measure
from benchmarks.options import add_assignments

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS, SHAPES = ("red", "green", "blue", "yellow"), ("circle", "square", "triangle")
QUESTION = "Label this picture."
_FULL = {"side": 512, "pictures": 96, "held_out": 48, "epochs": 3, "batch_size": 8}
_SHORT = {"side": 256, "pictures": 16, "held_out": 12, "epochs": 4, "batch_size": 4}
_PIXELS_A_TOKEN = 64  # along each side
_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def draw(rng: random.Random, colour: str, shape: str) -> Image.Image:
    picture, radius = Image.new("RGB", (256, 256), "white"), rng.randint(50, 90)
    x, y = (rng.randint(radius, 256 - radius) for _ in range(2))
    pen, box = ImageDraw.Draw(picture), (x - radius, y - radius, x + radius, y + radius)
    if shape == "triangle":
        pen.regular_polygon((x, y, radius), 3, fill=colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(box, fill=colour)
    return picture


def write_rows(folder: Path, name: str, count: int) -> Path:
    rng = random.Random(name)
    lines = []
    for number in range(count):
        colour = COLOURS[number % len(COLOURS)]
        shape = SHAPES[number % len(SHAPES)]
        file = folder / f"{name}-{number}.png"
        draw(rng, colour, shape).save(file)
        prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        completion = [{"role": "assistant", "content": [{"type": "text", "text": f"{shape}: {colour}"}]}]
        lines.append(json.dumps({"images": [str(file)], "prompt": prompt, "completion": completion}) + "\n")
    path = folder / f"{name}.jsonl"
    path.write_text("".join(lines))
    return path


def one_tile(side: int) -> dict[str, Any]:
    """The processor's settings for a picture as one tile of this many pixels."""
    size = {"longest_edge": side}
    tokens = (side // _PIXELS_A_TOKEN) ** 2
    return {"do_image_splitting": False, "size": size, "max_image_size": size, "image_seq_len": tokens}


def _rows(path: str | Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def train_with_trl(settings: dict[str, Any], tuning: dict[str, Any]) -> None:
    import datasets
    import peft
    import transformers
    import trl

    from benchmarks.peers import trainer_arguments

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        """From one step's end to the next, since TRL resizes the images between them."""

        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    transformers.set_seed(settings["seed"])
    options = {name: tuning[name] for name in ("dtype", "attn_implementation")}
    layers = rf".*text_model.*\.({'|'.join(_LAYERS)})"
    trainer = trl.SFTTrainer(
        model=transformers.AutoModelForImageTextToText.from_pretrained(settings["model"], **options),
        processing_class=transformers.AutoProcessor.from_pretrained(settings["model"], **settings["processor_kwargs"]),
        args=trl.SFTConfig(max_length=None, **trainer_arguments(settings, tuning)),
        train_dataset=datasets.Dataset.from_list(_rows(settings["data"])).cast_column(
            "images", datasets.List(datasets.Image())
        ),
        peft_config=peft.LoraConfig(r=settings["lora_r"], lora_alpha=settings["lora_alpha"], target_modules=layers),
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.save_model()
    Path(settings["output_dir"], "seconds.json").write_text(json.dumps([b - a for a, b in pairwise(ends)]))


def accuracies(settings: dict[str, Any], held_out: Path, adapters: dict[str, Path]) -> dict[str, float]:
    """The share of pictures for which the likeliest tokens are exactly the answer, by the model's own forward."""
    import peft
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(settings["model"], **settings["processor_kwargs"])
    base = transformers.AutoModelForImageTextToText.from_pretrained(settings["model"], dtype=torch.float32).eval()
    cases = []
    for row in _rows(held_out):
        prompt = processor.apply_chat_template(row["prompt"], add_generation_prompt=True)
        whole = processor.apply_chat_template(row["prompt"] + row["completion"]).rstrip("\n")
        asked, inputs = (
            processor(text=text, images=[Image.open(row["images"][0])], return_tensors="pt") for text in (prompt, whole)
        )
        with torch.no_grad():
            image = base.model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"])
        cases.append((inputs["input_ids"], asked["input_ids"].shape[1], image))

    @torch.no_grad()
    def accuracy(model: Any) -> float:
        right = 0
        for ids, start, image in cases:
            guesses = model(input_ids=ids, mm_encoder_outputs={"image": image}).logits[0, start - 1 : -1].argmax(1)
            right += torch.equal(guesses, ids[0, start:])
        return right / len(cases)

    found = {"untrained": accuracy(base)}
    for name, folder in adapters.items():
        adapted = peft.PeftModel.from_pretrained(base, folder)
        found[name], base = accuracy(adapted), adapted.unload()
    return found


def compare(options: argparse.Namespace, folder: Path) -> str:
    import torch

    from truetune.model.precision import choose_precision

    size = (_SHORT if options.short else _FULL) | dict(options.size)
    bf16 = choose_precision(None, torch.device("cpu")) == "bf16"
    settings = {
        "model": options.model,
        "data": str(write_rows(folder, "train", size["pictures"])),
        "processor_kwargs": one_tile(size["side"]) | dict(options.processor),
        "num_train_epochs": size["epochs"],
        "batch_size": size["batch_size"],
        **{"lora_r": 16, "lora_alpha": 32, "learning_rate": 1e-3, "lr_scheduler_type": "linear", "warmup_steps": 1},
        **{"optim": "adamw_torch_fused", "adam_beta1": 0.9, "adam_beta2": 0.999, "weight_decay": 0.0},
        **{"max_grad_norm": 1.0, "seed": 0, "shuffle": False},
    }
    tuning = {"dtype": "bfloat16" if bf16 else "float32", "bf16": bf16, "attn_implementation": "sdpa"}
    tuning |= {"gradient_checkpointing": False, "per_device_train_batch_size": size["batch_size"]} | dict(options.trl)

    ours = folder / "truetune"
    ours.mkdir()
    cost = run_truetune(settings | {"sample_max_new_tokens": 1} | dict(options.set), ours)
    job = json.dumps([settings | {"output_dir": str(folder / "trl")}, tuning])
    command = [sys.executable, "-m", "benchmarks.images", "--trl-job", job]
    theirs = vars(measure(command, log=folder / "trl.log", env={"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}))
    seconds = {"truetune": [step["seconds"] for step in cost["steps"]]}
    seconds["TRL"] = json.loads((folder / "trl" / "seconds.json").read_text())
    held_out = write_rows(folder, "held-out", size["held_out"])
    right = accuracies(settings, held_out, {"truetune": ours / "result", "TRL": folder / "trl"})

    times = {
        name: [sum(steps[: len(steps) // size["epochs"]]), sum(steps), process["wall_seconds"]]
        for (name, steps), process in zip(seconds.items(), (cost, theirs), strict=True)
    }
    lines = [f"{size['pictures']} pictures of {size['side']} pixels, {size['epochs']} epochs, {tuning['dtype']}.", ""]
    lines += ["| | first epoch, s | all steps, s | whole run, s | peak GiB | right answers |", "|---" * 6 + "|"]
    for name, process in (("truetune", cost), ("TRL", theirs)):
        cells = [*(f"{each:.1f}" for each in times[name]), f"{process['peak_bytes'] / 2**30:.2f}", f"{right[name]:.0%}"]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    ratios = (f"{slow / fast:.2f}" for fast, slow in zip(times["truetune"], times["TRL"], strict=True))
    lines += [f"| TRL / truetune | {' | '.join(ratios)} | | |", "", f"Untrained: {right['untrained']:.0%} right."]
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--short", action="store_true", help="smaller pictures, and fewer")
    parser.add_argument("--model", default=MODEL, help="an Idefics3 model (default: %(default)s)")
    parser.add_argument("--trl-job", help=argparse.SUPPRESS)
    add_assignments(parser, "--size", f"any of {', '.join(_FULL)}")
    add_assignments(parser, "--processor", "settings of the processor, for both sides")
    add_assignments(parser, "--set", "further settings for truetune alone")
    add_assignments(parser, "--trl", "further arguments for TRL alone")
    options = parser.parse_args(arguments)
    if options.trl_job:
        train_with_trl(*json.loads(options.trl_job))
        return
    if not Path(options.model).is_dir():
        from huggingface_hub import snapshot_download

        snapshot_download(options.model, ignore_patterns="onnx/*")
    with tempfile.TemporaryDirectory() as folder:
        print(compare(options, Path(folder)))


if __name__ == "__main__":
    main()
