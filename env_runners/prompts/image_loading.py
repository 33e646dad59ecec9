"""Reads and decodes the images of rows and envs to upright, opaque RGB."""

import hashlib
import io
import urllib.request
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

from env_runners.prompts.row_records import MAX_ROW_BYTES
from rewards.base.errors import InputError

MAX_PIXELS = 120_000_000
THUMBNAIL_SIZE = (320, 320)


@dataclass(frozen=True)
class DecodedImage:
    image: Image.Image  # upright, opaque and RGB
    key: int  # a 62-bit hash of the pixels

    def thumbnail(self) -> bytes:
        small, data = self.image.copy(), io.BytesIO()
        small.thumbnail(THUMBNAIL_SIZE)
        small.save(data, "JPEG", quality=80)
        return data.getvalue()


def read_image(source: Any) -> Any:
    """Read a path or data URL into bytes, on the driver, since runners may lack the file."""
    if not isinstance(source, str):
        return source
    try:
        if source.startswith("data:"):
            with urllib.request.urlopen(source) as decoded:
                return decoded.read()
        if Path(source).stat().st_size > MAX_ROW_BYTES:
            raise InputError(f"it is over {MAX_ROW_BYTES >> 20} MiB. Scale it down")
        return Path(source).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"can't read the image {source[:200]}: {error}.") from None


def decode_image(source: bytes | np.ndarray | Image.Image) -> DecodedImage:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if isinstance(source, np.ndarray):
                source = Image.fromarray(source)
            image = Image.open(io.BytesIO(source)) if isinstance(source, bytes) else source
        if image.width * image.height > MAX_PIXELS:  # known from the header, before any decoding
            raise Image.DecompressionBombError
        image = _to_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise InputError(f"an image has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, SyntaxError, ValueError, ImageCms.PyCMSError) as error:
        reason = "it isn't in a known format" if "cannot identify" in str(error) else error
        raise InputError(f"an image can't be decoded: {reason}. Replace it.") from None
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
    return DecodedImage(image, int.from_bytes(digest[:8]) >> 2)


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB. `convert` alone shows what is under transparency, and clips 16-bit grey."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
        )
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # or vLLM would apply the transparency, or the rotation, again
    return image
