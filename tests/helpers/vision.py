"""Tiny random vision models with their processors, generated pictures, and the models' own forward on them."""

import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast

from tests.helpers.tiny import make_tokenizer, sentence, write_jsonl
from truetune.compat import processor_without_video

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3")
_SIZES = ((40, 24), (24, 56), (33, 33), (64, 20))
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_TEXT = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
_SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}


def _template(image):
    return (
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% if m['content'] is string %}{{ m['content'] }}"
        "{% else %}{% for part in m['content'] %}{% if part['type'] == 'image' %}" + image + "{% else %}"
        "{{ part['text'] }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _tokenizer(image, named=None, others=()):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(make_tokenizer().backend_tokenizer.to_str()),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=_template(image),
        extra_special_tokens=named or {},
    )
    tokenizer.add_tokens(list(others), special_tokens=True)
    return tokenizer


def _idefics3():
    tokenizer = _tokenizer("<image>", others=_IDEFICS_TOKENS)
    config = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "scale_factor": 2, "pad_token_id": 0}
    config |= {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _SIGLIP | {"image_size": 16}}
    pixels = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    return tokenizer, config, "Idefics3", pixels, {"processor_class": "Idefics3Processor", "image_seq_len": 4}


def _gemma3():
    tokenizer = _tokenizer("<start_of_image>", _GEMMA_TOKENS)
    text = _TEXT | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    config = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in _GEMMA_TOKENS} | {"mm_tokens_per_image": 9}
    config |= {"text_config": text, "vision_config": _SIGLIP | {"image_size": 24, "vision_use_head": False}}
    outer = {"processor_class": "Gemma3Processor", "image_seq_length": 9}
    return tokenizer, config, "Gemma3", {"size": {"height": 24, "width": 24}}, outer


def _qwen(family):
    tokenizer = _tokenizer("<|vision_start|><|image_pad|><|vision_end|>", _QWEN_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    text, tower = _TEXT | {"rope_parameters": rope}, _QWEN_TOWER | {"patch_size": 4}
    if family == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    else:
        tower |= {"num_position_embeddings": 16} | ({"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {})
    if family == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
        text |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    config = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in _QWEN_TOKENS}
    outer = {"processor_class": "Qwen2_5_VLProcessor" if family == "qwen2_5_vl" else "Qwen3VLProcessor"}
    pixels = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    return tokenizer, config | {"text_config": text, "vision_config": tower}, "Qwen2VL", pixels, outer


def save_vision_model(folder, family):
    pytest.importorskip("transformers", "5.25")
    made = {"idefics3": _idefics3, "gemma3": _gemma3}.get(family, functools.partial(_qwen, family))()
    tokenizer, config, kind, pixels, outer = made
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **config), dtype=torch.float32)
    for parameter in model.parameters():  # no weight stays at zero, where it could hide a fault
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    getattr(transformers, f"{kind}ImageProcessorPil")(**pixels).save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(json.dumps(outer))
    return str(folder)


def picture(seed):
    width, height = _SIZES[seed % len(_SIZES)]
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def question(rng, images):
    """`images` are seeds. Text comes first in some, so that two images can follow the same tokens."""
    parts = [{"type": "image"} for _ in images] + [{"type": "text", "text": sentence(rng, 5)}]
    return {"role": "user", "content": parts[::-1] if rng.random() < 0.3 else parts}


def answer(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def image_rows(folder, pairs=False, images=((0,), (4,), (), (1, 2), (0,), (3,))):
    """A file of TRL's rows, and the rows. Pictures 0 and 4 are of one size, so their tokens are equal."""
    rng, rows = random.Random(0), []
    for seeds in images:
        for seed in seeds:
            picture(seed).save(folder / f"{seed}.png")
        row = {"images": [f"{seed}.png" for seed in seeds], "prompt": [question(rng, seeds)]}
        sides = {"chosen": "red", "rejected": "blue"} if pairs else {"completion": "the"}
        rows.append(row | {side: [answer(f"{word} {sentence(rng, 8)}")] for side, word in sides.items()})
    return write_jsonl(folder / f"{'pairs' if pairs else 'chats'}-{len(rows)}.jsonl", rows), rows


class Own:
    """transformers' processor and model, on one sequence at a time."""

    def __init__(self, folder, pictures, model=None, **options):
        self.pictures = pictures
        self.model = model or AutoModelForImageTextToText.from_pretrained(
            folder, attn_implementation="eager", dtype=torch.float32, use_kernels=False
        )
        with processor_without_video() as no_video:
            self.processor = AutoProcessor.from_pretrained(folder, **no_video, **options)

    def inputs(self, row, side=None):
        messages = row["prompt"] + (row[side] if side else [])
        text = self.processor.apply_chat_template(messages, add_generation_prompt=not side)
        images = [Image.open(self.pictures / name) for name in row["images"]]
        text = text.removesuffix("\n") if side else text
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def log_probs(self, row, side="completion"):
        inputs, start = self.inputs(row, side), self.inputs(row)["input_ids"].shape[1]
        logits = self.model(**inputs, use_cache=False).logits[0, start - 1 : -1]
        return logits.log_softmax(1).gather(1, inputs["input_ids"][0, start:, None])[:, 0]

    def greedy(self, row, length):
        inputs = self.inputs(row)
        made = self.model.generate(**inputs, max_new_tokens=length, do_sample=False, pad_token_id=0)
        return made[0, inputs["input_ids"].shape[1] :].tolist()

    def gradient_norm(self, loss, tower):
        self.model.zero_grad()
        loss.backward()
        text = ("language_model", "text_model", "lm_head")
        named = self.model.named_parameters()
        kept = [p.grad for name, p in named if p.grad is not None and (tower or any(part in name for part in text))]
        return torch.nn.utils.get_total_norm(kept).item()
