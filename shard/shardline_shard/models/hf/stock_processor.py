"""Turns a prompt with images into the model's inputs, with the checkpoint's own processor."""

import io
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import transformers
from PIL import Image
from tokenizers import Tokenizer, pre_tokenizers

from shardline_common.settings import ShardSettings
from shardline_common.vision.images import decode
from shardline_common.vision.processor import TOKEN_BREAK
from shardline_shard.models.interface import SourceMedia

logger = logging.getLogger(__name__)


class HfProcessor:
    """Works on a thread of its own, so that steps go on meanwhile."""

    def __init__(self, settings: ShardSettings) -> None:
        self._processor = read_processor(settings)
        if getattr(self._processor, "image_processor", None) is None:
            raise ValueError("it has no image processor")
        self._image_marker = find_image_marker(self._processor)
        self._tokenizer = getattr(getattr(self._processor, "tokenizer", None), "backend_tokenizer", None)
        self._thread = ThreadPoolExecutor(1, "processor")

    def submit(self, images: Sequence[SourceMedia]) -> Future[dict[str, Any]]:
        """The result is the inputs of `generate`, or a ValueError."""
        return self._thread.submit(self._process, images)

    def _process(self, images: Sequence[SourceMedia]) -> dict[str, Any]:
        texts = [*(image.text_before for image in images), images[-1].text_after]
        with splitting_at_token_breaks(self._tokenizer, texts):
            try:
                pictures = [decode(image.data) for image in images]
                inputs = self._call_processor(texts, pictures, images[0].add_special_tokens)
            except Exception as error:  # A processor may raise anything.
                message = f"invalid image content: the model's processor refuses this prompt: {error}"
                raise ValueError(message) from error
        return {name: value for name, value in inputs.items() if name != "labels"}

    def _call_processor(self, texts: list[str], pictures: list[Image.Image], add_special_tokens: bool) -> Any:
        """There is one text before each picture, and one after the last."""
        processor = self._processor
        if isinstance(processor, transformers.IdeficsProcessor):
            # It takes texts and pictures in turns, and always adds the BOS token.
            turns: list[str | Image.Image] = [texts[0].removeprefix(processor.tokenizer.bos_token)]
            for picture, text in zip(pictures, texts[1:], strict=True):
                turns += [picture, text]
            return processor(text=[turns], return_tensors="pt")
        prompt = self._image_marker.join(texts)
        return processor(text=[prompt], images=[pictures], add_special_tokens=add_special_tokens, return_tensors="pt")


@contextmanager
def splitting_at_token_breaks(tokenizer: Tokenizer | None, texts: list[str]) -> Iterator[None]:
    """Make the tokenizer end a token at each `TOKEN_BREAK` in `texts`, and drop the break itself.

    Pre-tokenizing comes after the search for control tokens, which misses the broken ones.
    """
    if not any(TOKEN_BREAK in text for text in texts):
        yield
        return
    if tokenizer is None:
        raise ValueError(
            "a message spells out one of this model's control tokens, which its processor's slow tokenizer cannot keep "
            "as text in a prompt with images"
        )
    original, split = tokenizer.pre_tokenizer, pre_tokenizers.Split(TOKEN_BREAK, "removed")
    stages: list[pre_tokenizers.PreTokenizer]
    if original is None:
        stages = [split]
    elif isinstance(original, pre_tokenizers.Metaspace):
        stages = [original, split]  # In the other order, it would add a space after each break.
    else:
        stages = [split, original]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(stages)
    try:
        yield
    finally:
        tokenizer.pre_tokenizer = original


def load_hf_processor(settings: ShardSettings) -> HfProcessor | None:
    try:
        processor = HfProcessor(settings)
        processor.submit([sample_image()]).result()
        return processor
    except Exception as error:  # such as a missing file, or a processor that needs torchvision
        logger.warning("Serving text only, since the model's processor does not load: %s", str(error).strip())
        return None


def read_processor(settings: ShardSettings) -> Any:
    """Load the processor without its part for videos, which would need torchvision."""
    path, trusted = settings.model_path, settings.trust_remote_code
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trusted)
    if config.model_type == "vision-encoder-decoder":  # Most of these checkpoints name no processor.
        return transformers.TrOCRProcessor.from_pretrained(path)
    processor_class = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if processor_class is None or processor_class.get_attributes()[-1] != "video_processor":
        return transformers.AutoProcessor.from_pretrained(path, trust_remote_code=trusted)
    other_parts = processor_class.get_attributes()[:-1]
    overrides = {"get_attributes": staticmethod(lambda: other_parts)}
    without_video: Any = type(processor_class.__name__, (processor_class,), overrides)
    return without_video.from_pretrained(path)


def find_image_marker(processor: Any) -> str:
    """Return the text that stands for an image: its token, with any that the chat template puts around it."""
    token = str(getattr(processor, "image_token", None) or "")
    if not getattr(processor, "chat_template", None):
        return token
    content = [{"type": "text", "text": "BEFORE"}, {"type": "image"}, {"type": "text", "text": "AFTER"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    between = str(prompt).partition("BEFORE")[2].partition("AFTER")[0].strip()
    printed_the_list = "'type'" in between  # as a template for text alone does
    if token in between and not printed_the_list:
        return between
    return token


def token_ids_of(inputs: dict[str, Any]) -> list[int]:
    if "input_ids" not in inputs:
        return [0]  # A model that reads nothing but an image gets one token, to stand for its prompt.
    token_ids: list[int] = inputs["input_ids"][0].tolist()
    return token_ids


def sample_image(text_after: str = "a") -> SourceMedia:
    """Return a short prompt with one image, for the start-up checks. No two of its patches are alike."""
    ramp = Image.linear_gradient("L")
    picture = Image.merge("RGB", [ramp, ramp.rotate(90), Image.radial_gradient("L")]).resize((84, 56))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return SourceMedia(file.getvalue(), 0, (), text_after=text_after, add_special_tokens=True)
