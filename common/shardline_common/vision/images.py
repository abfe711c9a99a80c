"""Decoding image files. The router does it to check them, and the shard again for their pixels."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF")
"""Pillow knows many more, some through outside programs, which a client's bytes should not reach."""

Size = tuple[int, int]
"""Width, then height."""


class BadImage(ValueError):
    pass


def decode(data: bytes, max_pixels: int | None = None) -> Image.Image:
    """Return a file's first frame as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])
        if max_pixels is None or image.width * image.height <= max_pixels:
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except UnidentifiedImageError:
        raise BadImage(f"invalid image: the file is none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise BadImage(str(error)) from error
    except Exception as error:  # decoders report a damaged file with all kinds of exceptions
        raise BadImage(f"invalid image: {error}") from error
    raise BadImage(f"Image size {image.width}x{image.height} is above the limit of {max_pixels} pixels")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # A plain conversion would clip every value above 255 to white.
        return image.convert("I").point(lambda value: value / 256).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")
