"""The writer of a folder that `from_pretrained` loads."""

from pathlib import Path

from transformers import PreTrainedModel

from truetune.exporting.measuring import check_prompting
from truetune.exporting.merge import Merged
from truetune.exporting.writer import Writer
from truetune.model.precision import DTYPES
from truetune.model.writing.configs import say_files_left_out
from truetune.model.writing.writer import WriteOptions, write_model


class SafetensorsWriter(Writer):
    """Weights that the run left alone are cast only if a `dtype` is asked for."""

    def write(self, merged: Merged, folder: Path) -> PreTrainedModel:
        dtype = DTYPES[self.type_name(merged)]
        options = WriteOptions(changed=merged.changed, dtype=dtype, cast_unchanged=self.options.dtype is not None)
        stored = write_model(folder, merged.model, merged.spec, options)
        assert stored is not None
        say_files_left_out(merged.spec)
        check_prompting(folder, merged.spec)
        return stored.model()
