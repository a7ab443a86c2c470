"""Images as HTML. They are decoded and written anew into the page, which serves no files."""

import base64
import io

from truetune.data.images.files import decode
from truetune.data.schemas.rows import BadRow
from truetune.errors import InputError

_LARGEST = 192, 192


def thumbnail(contents: bytes) -> str:
    try:
        image = decode(contents, "The image").convert("RGB")
    except BadRow as fault:
        raise InputError(f"{fault}.") from None
    image.thumbnail(_LARGEST)
    image.save(file := io.BytesIO(), "JPEG")
    return (
        f'<img class="thumbnail" alt="image" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'
    )
