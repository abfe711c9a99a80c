"""The router's part of the fingerprint: what turns a request into tokens, and tokens into a reply."""

from pathlib import Path

from shardline_common.identity import combined_digest, file_digest, package_versions, settings_files
from shardline_common.settings import RouterSettings

PACKAGES = ("shardline", "tokenizers", "jinja2", "llguidance", "numpy", "av")
FLAGS = (
    "ignore_generation_config",
    "allow_control_tokens",
    "disable_grammar_support",
    "logprobs_mode",
    "watermark_gamma",
    "watermark_delta",
    # A note may take the place of an image that these rule out.
    "allowed_image_hosts",
    "max_image_fetch_size",
    "max_image_pixels",
    # These truncate a prompt or shorten an answer. A limit that only refuses requests does not count.
    "max_input_tokens",
    "max_total_tokens",
    "max_reply_tokens",
    "allowed_max_new_tokens",
)


def router_fingerprint(settings: RouterSettings) -> str:
    """Hash the tokenizer, the chat templates, the generation defaults, and the flags that change answers."""
    files = [*settings_files(Path(settings.model_path)), Path(settings.tokenizer_path)]
    if settings.tokenizer_config_path:
        files.append(Path(settings.tokenizer_config_path))
    flags = {name: getattr(settings, name) for name in FLAGS}
    return combined_digest([[file_digest(file) for file in files], flags, package_versions(*PACKAGES)])
