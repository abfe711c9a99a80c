"""Chooses how the images of a prompt are expanded for the shards' model."""

from collections.abc import Awaitable, Callable
from functools import partial

from shardline_common.settings import RouterSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.images import ImageExpander, image_size
from shardline_router.admission.media import Expander, MediaLoader
from shardline_router.backend.expansion import ShardExpander
from shardline_router.core.workers import Offload
from shardline_router.text.tokenizer import Tokenizer


def media_loader(
    settings: RouterSettings,
    tokenizer: Tokenizer,
    info: pb.InfoResponse,
    expand: Callable[[list[pb.Media]], Awaitable[pb.ExpandResponse]],
    offload: Offload,
) -> MediaLoader:
    decoder = partial(image_size, max_pixels=settings.max_image_pixels)
    expander: Expander
    if info.implementation == "native":
        expander = ImageExpander(settings.model_path, tokenizer, offload)
    else:
        expander = ShardExpander(expand, tokenizer)
    return MediaLoader(settings, tokenizer, offload, decoder, expander)
