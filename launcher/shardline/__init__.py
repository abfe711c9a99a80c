"""shardline in a Python program: the engine of the server, without HTTP.

with shardline.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for completion in llm.generate(["The capital of France is"], max_new_tokens=8):
        print(completion.text)
"""

from shardline.llm import LLM
from shardline.parameters import Parameters
from shardline.results import Completion, Embedding
from shardline_common.process.errors import LaunchError
from shardline_router.core.errors import InvalidRequest, RequestError
from shardline_router.core.events import ToolCall
from shardline_router.core.request import PromptToken, Token

__all__ = [
    "LLM",
    "Completion",
    "Embedding",
    "InvalidRequest",
    "LaunchError",
    "Parameters",
    "PromptToken",
    "RequestError",
    "Token",
    "ToolCall",
]
