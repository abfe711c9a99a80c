"""Prompts with images on the transformers back end, whose processor needs torch and so runs in the shard."""

import asyncio
from collections.abc import Awaitable, Callable

from shardline_common.modalities import IMAGE
from shardline_common.vision.processor import escape_token_breaks, with_token_breaks
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.media import Expansion, MediaFile
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.prompt import MediaLink, Parts, PlainText, TokenIds
from shardline_router.text.tokenizer import Tokenizer


class ShardExpander:
    attends_both_ways = False

    def __init__(self, expand: Callable[[list[pb.Media]], Awaitable[pb.ExpandResponse]], tokenizer: Tokenizer) -> None:
        self._expand, self._tokenizer = expand, tokenizer
        # Prompts queue here and not in the shard, where one whose client has left would still be processed.
        self._turn = asyncio.Lock()

    async def expand(
        self, prompt: Parts, files: list[MediaFile], add_special_tokens: bool, max_tokens: int | None
    ) -> Expansion:
        texts = [""]
        for part in prompt.parts:
            if isinstance(part, TokenIds):
                raise InvalidRequest("this model takes images only beside text, and not beside token ids")
            if isinstance(part, MediaLink):
                texts.append("")
            elif isinstance(part, PlainText):
                texts[-1] += with_token_breaks(part.text)
            else:
                texts[-1] += escape_token_breaks(part)
        try:
            spans = [
                pb.Media(modality=IMAGE, data=file.data, text_before=text)
                for file, text in zip(files, texts, strict=False)
            ]
            spans[0].add_special_tokens, spans[-1].text_after = add_special_tokens, texts[-1]
        except UnicodeError:
            raise InvalidRequest("the text has an unpaired surrogate") from None
        async with self._turn:
            reply = await self._expand(spans)
        for span in spans:
            span.start, span.length = reply.start, reply.length
        spans[0].extent = reply.extent
        token_ids = list(reply.token_ids)
        return Expansion(Parts([self._tokenizer.decode(token_ids, skip_special_tokens=False)]), token_ids, spans)
