"""From a `multipart/form-data` body to the value that a JSON body would have, with its files as bytes."""

import io
from typing import Any

from multipart import MultipartError, MultipartParser, parse_options_header  # type: ignore[import-untyped]

from shardline_router.http.body_limit import BodyLimit
from shardline_router.http.errors import ApiError
from shardline_router.http.reading import decompress, is_compressed

MOST_PARTS = 128
FILE_FIELD = "file"


def parse_form(data: bytes, encoding: str, content_type: str, limit: BodyLimit) -> dict[str, Any]:
    """The parts named `NAME[]` become a list, and an empty field counts as absent."""
    media_type, options = parse_options_header(content_type)
    if media_type != "multipart/form-data" or not options.get("boundary"):
        raise ApiError(415, "validation", "send the body as multipart/form-data, as `curl -F file=@speech.wav` does")
    if is_compressed(encoding):
        data = decompress(data, encoding, limit.max_bytes)
    parser = MultipartParser(
        io.BytesIO(data),
        options["boundary"],
        charset="latin-1",  # Only for the headers: a file's name is not used, and may be in any encoding.
        part_limit=MOST_PARTS,
        # These two keep every part in memory, where the whole body already is.
        spool_limit=len(data),
        memory_limit=len(data),
    )
    fields: dict[str, Any] = {}
    lists: dict[str, list[str]] = {}
    try:
        for part in parser:
            if part.name == FILE_FIELD:
                if FILE_FIELD in fields:
                    raise ApiError(400, "validation", f"the form has more than one `{FILE_FIELD}`; send one at a time")
                fields[part.name] = part.raw
            elif part.name.endswith("[]"):
                lists.setdefault(part.name.removesuffix("[]"), []).append(part.raw.decode())
            elif part.size:
                fields[part.name] = part.raw.decode()
    except MultipartError as error:
        raise ApiError(400, "validation", f"the body is not a valid multipart form: {error}") from None
    except UnicodeDecodeError:
        message = f"the field {part.name[:64]!r} is not UTF-8 text; a file goes in `{FILE_FIELD}`"
        raise ApiError(400, "validation", message) from None
    limit.check_form(len(data), file_bytes=len(fields.get(FILE_FIELD, b"")))
    return fields | lists
