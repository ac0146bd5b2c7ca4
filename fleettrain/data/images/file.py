"""Decoding one image file to RGB, whatever its name claims."""

import io
import os
import re
import struct

import numpy as np
import simplejpeg
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 80_000_000
MAX_BYTES = 512 * 1024 * 1024

Box = tuple[int, int, int, int]  # top, left, height, width

_BASELINE, _END = 0xC0, b"\xff\xd9"
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
_TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels"
# An EXIF orientation other than upright, in either byte order.
_TURNED = re.compile(rb"\x01\x12\0\x03\0\0\0\x01\0[\x02-\x08]|\x12\x01\x03\0\x01\0\0\0[\x02-\x08]")
# libjpeg only warns about these, and makes up the pixels that it could not read.
_DAMAGED = re.compile(r"premature end|bad \w+ code|instead of RST", re.IGNORECASE)


class ImageFile:
    """An upright image whose size is known before its pixels are decoded.

    Ordinary JPEG files are decoded only as far as a crop needs. Pillow reads everything else.
    """

    def __init__(self, source: str | bytes) -> None:
        """`source` is the file's path, or its contents."""
        self._data = bytearray(source) if isinstance(source, bytes) else _read(source)
        self._frame = _find_frame(self._data)
        if self._frame:
            self.height, self.width = struct.unpack_from(">HH", self._data, self._frame + 5)
            if self.height * self.width > MAX_PIXELS:
                raise ValueError(_TOO_LARGE)
        else:
            self._pixels = _decode_any(self._data)
            self.height, self.width = self._pixels.shape[:2]

    def crop(self, box: Box, at_least: int | None = None) -> np.ndarray:
        """The uint8 RGB pixels in `box`, perhaps shrunk, but not below `at_least` on a side."""
        top, left, height, width = box
        shrink = 1
        if self._frame:
            while at_least and shrink < 8 and min(height, width) >= 2 * shrink * at_least:
                shrink *= 2
            # The margin is for colour, which is interpolated from the rows below.
            pixels = self._decode_jpeg(min(self.height, top + height + 4 * shrink), shrink)
            if pixels is None:
                pixels, shrink = _decode_any(self._data), 1
        else:
            pixels = self._pixels
        return pixels[
            top // shrink : (top + height) // shrink, left // shrink : (left + width) // shrink
        ]

    def _decode_jpeg(self, rows: int, shrink: int) -> np.ndarray | None:
        """Decode the first `rows` rows, or return None to leave an unusual file to Pillow."""
        data, frame = self._data, self._frame
        # Most of the time goes to entropy decoding, which can stop early but cannot skip ahead.
        # A header that claims fewer rows makes it stop.
        if data[frame + 1] != _BASELINE:
            rows = self.height
        elif not data.endswith(_END):
            # It may be cut short, which must fail whatever the crop, or only lack the marker.
            data, rows = data + _END, self.height
        height, width = -(-rows // shrink), -(-self.width // shrink)
        pixels = np.empty((height, width, 3), np.uint8)
        struct.pack_into(">H", data, frame + 5, rows)
        try:
            simplejpeg.decode_jpeg(data, min_height=height, min_width=width, buffer=pixels)
        except ValueError as error:
            if _DAMAGED.search(str(error)):
                raise
            if "extraneous bytes" not in str(error):  # the rows that were left unread
                return None
        finally:
            struct.pack_into(">H", data, frame + 5, self.height)
        return pixels


def _read(path: str) -> bytearray:
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        data = bytearray(size)
        if not file.readinto(data):
            raise ValueError("the file is empty")
    return data


def _find_frame(data: bytearray) -> int:
    """The offset of the frame header of an upright, 8-bit, grey or colour JPEG. Otherwise 0."""
    try:
        simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # no JPEG, or one whose header draws a warning
        return 0
    at, frame = 2, 0
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == 0xDA:
            return frame
        if marker == 0xE1 and _TURNED.search(data, at, end):
            break
        if marker in (0xC0, 0xC1, 0xC2) and data[at + 4] == 8 and data[at + 9] in (1, 3):
            frame = at if min(struct.unpack_from(">HH", data, at + 5)) >= 8 else 0
        at = end
    return 0


def _decode_any(data: bytearray) -> np.ndarray:
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is not an image in one of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    # Pillow's own conversion would clip deep greyscale to white.
    sixteen_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF")
    if image.mode in ("I", "F") and not sixteen_bit:
        raise ValueError("its 32-bit samples have no fixed range. Save it with 8 or 16 bits")
    ImageOps.exif_transpose(image, in_place=True)
    if sixteen_bit:
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    return np.array(image.convert("RGB"))
