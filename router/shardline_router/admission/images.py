"""Images in a prompt: decoding them, and the placeholders that a native family has for each."""

from shardline_common.modalities import IMAGE
from shardline_common.vision.families import load_processor
from shardline_common.vision.images import BadImage, Size, decode
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.media import Expansion, MediaFile
from shardline_router.admission.parameters import set_by
from shardline_router.core.errors import InvalidRequest, Phrase, PromptTooLong
from shardline_router.core.prompt import MediaLink, Parts
from shardline_router.core.workers import Offload
from shardline_router.text.tokenizer import Tokenizer


def image_size(data: bytes, max_pixels: int) -> Size:
    try:
        return decode(data, max_pixels).size
    except BadImage as error:
        raise InvalidRequest(str(error)) from error


class ImageExpander:
    """Writes the placeholders that the family's processor gives for each image's size."""

    def __init__(self, model_path: str, tokenizer: Tokenizer, offload: Offload) -> None:
        self._processor = load_processor(model_path)
        self._tokenizer = tokenizer
        self._offload = offload
        self.attends_both_ways = self._processor.attends_both_ways

    async def expand(
        self, prompt: Parts, files: list[MediaFile], add_special_tokens: bool, max_tokens: int | None
    ) -> Expansion:
        return await self._offload(self._expand, prompt, files, add_special_tokens, max_tokens)

    def _expand(self, prompt: Parts, files: list[MediaFile], add_special_tokens: bool, most: int | None) -> Expansion:
        image_token_id = self._processor.image_token_id
        sizes = [file.size for file in files]
        try:
            placeholders = [self._processor.placeholders(size) for size in sizes]
        except BadImage as error:
            raise InvalidRequest(str(error)) from error
        counts = [tokens.count(image_token_id) for tokens in placeholders]
        if most is not None and sum(counts) > most:
            rule = "{prompt} must have less than {} tokens. Given: {} for its images alone"
            raise PromptTooLong(Phrase(rule + set_by("--max-input-tokens"), most, sum(counts)), "prompt")

        # As text, since a line break beside an image may join the prompt's own in one token.
        texts = ("".join(map(self._spell, tokens)) for tokens in placeholders)
        expanded = Parts([next(texts) if isinstance(part, MediaLink) else part for part in prompt.parts])
        token_ids = self._tokenizer.encode_parts(expanded, add_special_tokens)
        places = [place for place, token in enumerate(token_ids) if token == image_token_id]
        if len(places) != sum(counts):
            raise InvalidRequest(
                "invalid image content: a prompt with images cannot also hold the token "
                f"{self._spell(image_token_id)}; the image itself takes its place"
            )
        media, done = [], 0
        for file, size, count in zip(files, sizes, counts, strict=True):
            start, stop = places[done], places[done + count - 1] + 1
            extent = self._processor.extent(size)
            media.append(pb.Media(modality=IMAGE, data=file.data, start=start, length=stop - start, extent=extent))
            done += count
        return Expansion(expanded, token_ids, media)

    def _spell(self, token: str | int) -> str:
        return token if isinstance(token, str) else self._tokenizer.token_text(token)
