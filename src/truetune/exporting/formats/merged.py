"""A folder of safetensors that transformers and vLLM load: plain, or quantised as compressed-tensors."""

from truetune.exporting.options import Format

MERGED = Format(
    name="merged",
    writer="truetune.exporting.safetensors_folder:choose_writer",
    dtypes=("fp32", "bf16", "fp16"),
    spellings={"f32": "fp32", "float32": "fp32", "bfloat16": "bf16", "f16": "fp16", "float16": "fp16"},
    takes=("quantize", "calibration_data", "calibration_tokens", "device"),
)
