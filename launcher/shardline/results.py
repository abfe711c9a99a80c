"""What `LLM` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardline_router.core.events import Text, ToolCall
from shardline_router.core.reply import Reply
from shardline_router.core.request import Answer, PromptToken, Result, Token


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """The answer to one prompt or conversation."""

    text: str = ""
    finish_reason: str = "error"
    """`eos_token`, `stop_sequence`, `length` or `abort`; or `error`, with `keep_errors`."""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tokens: Sequence[Token] = field(default=(), repr=False)
    """Each has its `id`, `text`, `logprob`, `weight_version`, and with `top_n_tokens` its `alternatives`."""
    prompt_token_ids: Sequence[int] = field(default=(), repr=False)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prompt_logprobs: Sequence[PromptToken] = field(default=(), repr=False)
    routed_experts: NDArray[np.unsignedinteger] | None = field(default=None, repr=False, compare=False)
    """With `return_routed_experts`: `[tokens - 1, layers, experts per token]`, over the prompt and the answer."""
    seed: int | None = None
    """The seed that was used; None when greedy."""
    others: Sequence["Completion"] = ()
    """With `n`, the answers after this one."""
    error: str | None = None

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @classmethod
    def of(cls, result: Result, is_chat: bool) -> Self:
        first, *others = (cls._of_answer(answer, result, is_chat) for answer in result.answers)
        return replace(first, others=others)

    @classmethod
    def _of_answer(cls, answer: Answer, result: Result, is_chat: bool) -> Self:
        reply = Reply.of(answer) if is_chat else Reply([Text(answer.finish.text)])
        return cls(
            text=reply.text,
            finish_reason=answer.finish.reason.value,
            reasoning=reply.reasoning,
            tool_calls=reply.calls,
            # The router decodes alternatives on demand, with its tokenizer, which a result should not carry around.
            tokens=[replace(token, alternatives=list(token.alternatives)) for token in answer.tokens],
            prompt_token_ids=list(result.prompt.token_ids),
            prompt_tokens=len(result.prompt.token_ids),
            cached_tokens=answer.finish.cached_tokens,
            prompt_logprobs=[replace(token, alternatives=list(token.alternatives)) for token in answer.prefill],
            routed_experts=None if answer.finish.routes is None else answer.finish.routes.to_array(),
            seed=answer.finish.seed,
        )


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Embedding:
    text: str
    """The input."""
    vector: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    prompt_tokens: int = 0
    error: str | None = None
