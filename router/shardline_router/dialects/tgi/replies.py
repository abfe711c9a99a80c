"""What the native routes answer: TGI's fields, with those of LoRAX and LightLLM beside them."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from pydantic import BaseModel, Field

from shardline_router.core.request import Alternative, Answer, Finish, FinishReason, Result, Token
from shardline_router.dialects.tgi.bodies import Parameters
from shardline_router.http.encoding import encoded
from shardline_router.http.sse import event
from shardline_router.service.stream import Stream

Json = dict[str, Any]
CoarseReason = Literal["stop", "length"]


class TopToken(BaseModel):
    id: int
    text: str
    logprob: float
    special: bool


class GeneratedToken(TopToken):
    skipped: bool = Field(description="The token was a draft that speculation accepted.")
    alternative_tokens: list[TopToken] = Field([], description="With `return_k_alternatives`.")


class PrefillToken(BaseModel):
    id: int
    text: str
    logprob: float | None = Field(description="Null for the first token alone.")


class Summary(BaseModel):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None = Field(description="Null when greedy.")
    prompt_tokens: int
    skipped_tokens: int = Field(description="Tokens gained by speculation.")


class SequenceDetails(Summary):
    prefill: list[PrefillToken]
    tokens: list[GeneratedToken]
    top_tokens: list[list[TopToken]] = Field([], description="With `top_n_tokens`: one list for each token.")


class BestOfSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: list[BestOfSequence] = Field([], description="With `best_of`: the answers that lost.")


class GenerateResponse(BaseModel):
    generated_text: str
    details: Details | None = None
    prompt_tokens: int
    count_output_tokens: int
    finish_reason: CoarseReason
    tokens: list[GeneratedToken] = Field([], description="With `return_details`.")


class StreamDetails(Summary):
    input_length: int


class StreamResponse(BaseModel):
    index: int = Field(description="Counts from 1.")
    token: GeneratedToken
    top_tokens: list[TopToken] = []
    generated_text: str | None = Field(description="The whole text, in the last event.")
    details: StreamDetails | None = Field(description="In the last event, if asked for.")
    finished: bool
    finish_reason: CoarseReason | None


def coarse_reason(finish: Finish) -> CoarseReason:
    """Name a finish as LightLLM does."""
    return "length" if finish.reason is FinishReason.LENGTH else "stop"


def answer_text(finish: Finish, last: Token, print_eos_token: bool) -> str:
    return finish.text + last.text if print_eos_token and finish.reason is FinishReason.EOS_TOKEN else finish.text


@dataclass(frozen=True, slots=True)
class Replies:
    """Builds the replies to one request."""

    parameters: Parameters
    prefix: str
    """Goes before the generated text."""

    def whole(self, result: Result) -> Json:
        [answer], prompt_tokens = result.answers, len(result.prompt.token_ids)
        reply: Json = {"generated_text": self.text(answer.finish, answer.tokens[-1])}
        if self.parameters.details or self.parameters.decoder_input_details:
            reply["details"] = self._details(answer, prompt_tokens)
            if result.discarded:
                reply["details"]["best_of_sequences"] = [
                    {"generated_text": self.text(other.finish, other.tokens[-1]), **self._details(other, prompt_tokens)}
                    for other in result.discarded
                ]
        if self.parameters.return_details:
            reply["tokens"] = encoded(map(self._token, answer.tokens))
        return reply | {
            "prompt_tokens": prompt_tokens,
            "count_output_tokens": answer.finish.generated_tokens,
            "finish_reason": coarse_reason(answer.finish),
        }

    async def events(self, stream: Stream) -> AsyncIterator[bytes]:
        """Yield an event for each token, joining all that are ready."""
        index, prompt_tokens, top_n = 0, len(stream.prompts[0].token_ids), self.parameters.top_n_tokens
        async for updates in stream:
            events = []
            for update in updates:
                for token in update.tokens:
                    index += 1
                    payload = {
                        "index": index,
                        "token": self._token(token),
                        "generated_text": None,
                        "details": None,
                        "finished": False,
                        "finish_reason": None,
                    }
                    if top_n:
                        payload["top_tokens"] = _top_tokens(token, top_n)
                    if update.finish and token is update.tokens[-1]:
                        payload |= self._ending(update.finish, token, prompt_tokens)
                    events.append(event(payload))
            yield b"".join(events)

    def text(self, finish: Finish, last: Token) -> str:
        return self.prefix + answer_text(finish, last, self.parameters.print_eos_token)

    def _ending(self, finish: Finish, last: Token, prompt_tokens: int) -> Json:
        details = {**_summary(finish, prompt_tokens), "input_length": prompt_tokens}
        return {
            "generated_text": self.text(finish, last),
            "details": details if self.parameters.details else None,
            "finished": True,
            "finish_reason": coarse_reason(finish),
        }

    def _details(self, answer: Answer, prompt_tokens: int) -> Json:
        details = _summary(answer.finish, prompt_tokens)
        details["prefill"] = encoded(
            {"id": token.id, "text": token.text, "logprob": token.logprob} for token in answer.prefill
        )
        details["tokens"] = encoded(map(self._token, answer.tokens))
        if top_n := self.parameters.top_n_tokens:
            details["top_tokens"] = encoded(_top_tokens(token, top_n) for token in answer.tokens)
        return details

    def _token(self, token: Token) -> Json:
        fields = {
            "id": token.id,
            "text": token.text,
            "logprob": token.logprob,
            "special": token.special,
            "skipped": token.speculated,
        }
        if count := self.parameters.return_k_alternatives:
            fields["alternative_tokens"] = _top_tokens(token, count)
        return fields


def _top_tokens(token: Token, count: int) -> list[Alternative]:
    # An `Alternative` has the fields of a `TopToken`, and orjson writes dataclasses by itself.
    return list(islice(token.alternatives, count))


def _summary(finish: Finish, prompt_tokens: int) -> Json:
    return {
        "finish_reason": finish.reason,
        "generated_tokens": finish.generated_tokens,
        "seed": finish.seed,
        "prompt_tokens": prompt_tokens,
        "skipped_tokens": finish.speculated_tokens,
    }
