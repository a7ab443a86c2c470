import base64
import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import truetune
from tests.helpers.tiny import write_jsonl
from tests.helpers.vision import Own, answer, image_rows, picture, save_vision_model
from truetune.cli.main import main
from truetune.core import tree
from truetune.core.batch import Packing, build_batch
from truetune.data.cache import tokenizing
from truetune.data.images import files
from truetune.data.images.processor import ImageProcessor
from truetune.errors import InputError, RunError

TEXT = {"type": "text", "text": "the cat"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), "qwen3_vl")


def asked(*parts, **columns):
    return {"messages": [{"role": "user", "content": list(parts)}, answer("red")]} | columns


def paths_of(model, data, **settings):
    examples = truetune.inspect(model=model, data=data, **settings).train
    return [examples[at].paths[0] for at in range(len(examples))]


def test_every_form_gives_the_processors_tokens_and_pixels(model, tmp_path, monkeypatch):
    picture(0).save(file := tmp_path / "0.png")
    url = "data:image/png;base64," + base64.b64encode(contents := file.read_bytes()).decode()
    turns = [{"from": "human", "value": "<image>the cat"}, {"from": "gpt", "value": "red"}]
    rows = [
        asked({"type": "image"}, TEXT, images=["0.png"]),
        asked({"type": "image", "image": None, "text": None}, TEXT, image="0.png"),
        asked({"type": "image", "image": file.as_uri()}, TEXT),
        asked({"type": "image_url", "image_url": {"url": url}}, TEXT),
        asked({"type": "input_image", "image_url": url}, TEXT),
        {"conversations": turns, "images": [str(file)]},
        {"instruction": "<image>the cat", "output": "red", "images": ["0.png"]},
        {"prompt": "the cat", "completion": "red", "image": "0.png"},
    ]
    plain = {"prompt": "the cat", "completion": "red"}
    pq.write_table(
        pa.Table.from_pylist([plain | {"images": [{"bytes": contents, "path": "x"}]}]), tmp_path / "a.parquet"
    )
    with (tmp_path / "a.csv").open("w") as table:
        csv.writer(table).writerows([["messages", "images"], [json.dumps(rows[0]["messages"]), '["0.png"]']])
    found = paths_of(
        model, [write_jsonl(tmp_path / "a.jsonl", rows), str(tmp_path / "a.parquet"), str(tmp_path / "a.csv")]
    )
    monkeypatch.chdir(tmp_path)  # which is where the paths of rows from Python start
    in_memory = [plain | {"photo": each} for each in (picture(0), contents, "0.png", file)]
    found += paths_of(model, in_memory, columns={"images": "photo"})

    row = {"images": ["0.png"], "prompt": rows[0]["messages"][:1], "completion": [answer("red")]}
    assert [path.tokens.tolist() for path in found] == Own(model, tmp_path).inputs(row, "completion")[
        "input_ids"
    ].tolist() * 14
    for path in found:
        (span,) = path.images
        assert np.array_equal(files.decode(files.read_bytes(span.image.source), ""), picture(0))


def test_exif_rotation_is_honoured(model, tmp_path):
    (exif := Image.Exif())[0x0112] = 6  # to be turned a quarter clockwise
    picture(0).save(tmp_path / "turned.png", exif=exif)
    picture(0).rotate(-90, expand=True).save(tmp_path / "upright.png")
    rows = [asked(TEXT, image=tmp_path / name) for name in ("turned.png", "upright.png")]
    turned, upright, loaded = truetune.Trainer(model=model).log_probs(
        [*rows, asked(TEXT, image=Image.open(rows[0]["image"]))]
    )
    assert turned.tolist() == pytest.approx(upright.tolist(), abs=1e-5) == loaded.tolist()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (asked(TEXT, image="absent.png"), "absent.png cannot be read"),
        (asked(TEXT, image="cut.png"), "cut.png is damaged"),
        (asked(TEXT, images=["rows.jsonl"]), "rows.jsonl is not an image"),
        (asked(TEXT, images=["."]), "is not a file"),
        (asked(TEXT, image="large.png"), "large.png has more than 10,000 pixels"),
        (asked(TEXT, image="deep.png"), "more than 8 bits"),
        (asked(TEXT, image="thin.png"), r"processor refuses .*thin.png \(900x2\)"),
        (asked({"type": "image_url", "image_url": {"url": "https://example.invalid/a"}}), "invalid/a is a remote URL"),
        (asked({"type": "image"}, TEXT), "1 places for an image, and `images` has 0"),
        (asked({"type": "image"}, TEXT, images=["0.png", "0.png"]), "1 places for an image, and `images` has 2"),
        (asked(TEXT, images=[7]), "an image is a number"),
        ({"prompt": "a", "completion": "<image>", "images": ["0.png"]}, "an assistant's message has an image"),
    ],
)
def test_a_bad_image_names_its_row(row, cause, model, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_PIXELS", 10_000)
    picture(0).save(tmp_path / "0.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:900])
    for name, mode, size in (("large", "L", (101, 100)), ("deep", "I;16", (8, 8)), ("thin", "L", (900, 2))):
        Image.new(mode, size).save(tmp_path / f"{name}.png")
    with pytest.raises(InputError, match=f"rows.jsonl line 2: .*{cause}"):
        truetune.inspect(model=model, data=write_jsonl(tmp_path / "rows.jsonl", [asked(TEXT), row]))


def test_the_cache_follows_the_image_files(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "SECONDS_ALONE", 0)  # so that workers read them, a row each
    monkeypatch.setattr(tokenizing, "_BLOCK_ROWS", 1)
    data = write_jsonl(tmp_path / "rows.jsonl", [asked(TEXT, image=f"{seed}.png") for seed in (0, 1)])
    picture(0).save(tmp_path / "0.png")
    (before,) = paths_of(model, data, bad_rows="skip")
    picture(1).save(tmp_path / "1.png")
    assert [path.images[0].image.size for path in paths_of(model, data, bad_rows="skip")] == [(40, 24), (24, 56)]
    picture(4).save(tmp_path / "0.png")
    assert paths_of(model, data, bad_rows="skip")[0].images[0].image != before.images[0].image
    with pytest.raises(RunError, match=r"0\.png has changed"):
        truetune.Trainer(model=model).setup.spec.images.processor.pixels(before.images[0].image)


def test_a_stream_trains_as_the_file_does_in_16_bits(model, tmp_path):
    settings = {"model": model, "data": image_rows(tmp_path)[0], "max_steps": 2, "batch_size": 3, "shuffle": False}
    settings |= {"precision": "bf16", "lora_r": 2, "sample_max_new_tokens": 1}
    whole, streamed = (truetune.train(output_dir=tmp_path / str(on), streaming=on, **settings) for on in (False, True))
    assert [line["loss"] for line in streamed.metrics] == [line["loss"] for line in whole.metrics]


def test_an_image_is_never_cut_or_trained(model, tmp_path):
    picture(0).save(tmp_path / "0.png")
    later = [{"role": "user", "content": "a"}, answer("red"), *asked({"type": "image"}, TEXT)["messages"]]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"messages": later, "images": ["0.png"]}])
    ((whole,), settings) = paths_of(model, data, train_on="all"), {"train_on": "all"}
    ((start, end, _),) = whole.images
    assert whole.targets.tolist() == [*range(1, start), *range(end, len(whole))]
    (cut,), (kept,) = (paths_of(model, data, max_length=length, **settings) for length in (end - 1, end))
    assert (len(cut), cut.images, len(kept), kept.images) == (start, (), end, whole.images)


def test_inspect_and_plan_show_the_images(model, tmp_path, capsys):
    data, _ = image_rows(tmp_path)
    flags = ["--model", model, "--data", data, "--processor_kwargs", "max_pixels=256"]
    assert main(["inspect", *flags]) == main(["plan", *flags]) == 0
    shown = capsys.readouterr().out
    assert "<|vision_start|>[image: 0.png, 40x24, 2 tokens]<|vision_end|>" in shown and "vision tower" in shown
    inspection = truetune.inspect(model=model, data=data)
    assert inspection.summary.images == 6 and not any("Duplicates" in line for line in inspection.problems())
    (image,) = next(inspection.records())["sequences"][0]["images"]
    assert (image["file"], image["end"] - image["start"]) == (str(tmp_path / "0.png"), 15)
    with pytest.raises(InputError, match="processor_kwargs: max_pixel cannot be set"):
        truetune.inspect(model=model, data=data, processor_kwargs={"max_pixel": 1})


@given(st.lists(st.lists(st.sampled_from([1, 2, "a", "b"]), min_size=1, max_size=5), min_size=1, max_size=5))
def test_paths_share_exactly_their_common_text_and_images(rows):
    trees = []
    for row in rows:
        tokens, spans = [0], []
        for item in row:
            if isinstance(item, str):
                spans.append(tree.ImageSpan(len(tokens), len(tokens) + 2, tree.Image(ord(item), (1, 1), b"")))
            tokens += [9, 9] if isinstance(item, str) else [item]
        path = tree.TokenPath.of([*tokens, 3], [False] * len(tokens) + [True])
        trees.append(tree.Tree((tree.TokenPath(path.tokens, path.trained, images=tuple(spans)),)))
    batch = build_batch(trees, Packing())
    ends = [prefix[-1] for prefix in {tuple(row[: at + 1]) for row in rows for at in range(len(row))}]
    images = sorted(ord(item) for item in ends if isinstance(item, str))
    assert batch.tokens == 1 + len(ends) + len(images)
    assert sorted(span.image.digest for span, _ in (batch.images.placed if batch.images else ())) == images


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize(("family", "converts"), [("gemma3", None), ("qwen3_vl", False)])
def test_black_ink_on_a_transparent_picture_is_seen(tmp_path, family, converts, mode):
    model = save_vision_model(tmp_path / "model", family)
    processor = ImageProcessor([(model, None)], {}, False)
    processor.own.image_processor.do_convert_rgb = converts
    ink, on_paper = Image.new("RGBA", (64, 64), (0, 0, 0, 0)), Image.new("RGB", (64, 64), "white")
    for each, name in ((ink, "ink.png"), (on_paper, "paper.png")):
        each.paste("black", (8, 8, 40, 24))
        (each.convert(mode) if each is ink else each).save(tmp_path / name)
    seen, expected = (processor.pixels(processor.examine(str(tmp_path / name))[0]) for name in ("ink.png", "paper.png"))
    assert seen["pixel_values"].equal(expected["pixel_values"])
