"""The verdict on two replies to one request."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable

from shardline_launcher.commands.compare import ties
from shardline_launcher.commands.compare.replies import Place, Reply, same_text, shape_changes, spell, value_change
from shardline_launcher.commands.compare.report import Outcome, Verdict
from shardline_launcher.commands.request_file import RequestLine

Send = Callable[[RequestLine], Awaitable[Reply]]

_SIDES = ("old", "new")
_WITHOUT_GENERATION = ("tokenize", "embed", "rerank", "_tokens", "/tokens", "/forward")
_CONTEXT = 30


async def judge(line: RequestLine, old: Reply, new: Reply, servers: tuple[Send, Send], tolerance: float) -> Verdict:
    """Where the texts differ, the servers are asked once more, for their logprobs."""
    if old.status != new.status or old.failed != new.failed:
        return Verdict(Outcome.DIFFERENT, [f"status: {_status(old)} before, and {_status(new)} now"])
    if old.failed:
        verdict = Verdict(Outcome.REFUSED, [f"status: {_status(new)}"])
    elif line.method == "GET":
        verdict = Verdict(Outcome.SAME)  # What a server says of itself differs by right.
    elif any(word in line.url for word in _WITHOUT_GENERATION):
        change = value_change(old.body, new.body)
        verdict = Verdict(Outcome.DIFFERENT, [f"values: {change}"]) if change else Verdict(Outcome.SAME)
    else:
        verdict = await _judge_texts(line, old, new, servers, tolerance)
    same_answer = old.failed or line.method == "GET" or _first_difference(old, new) is None
    lost, verdict.added_paths = shape_changes(old, new, same_answer)
    if lost:
        verdict.outcome = Outcome.DIFFERENT
        verdict.reasons += [f"shape: {each}" for each in lost]
    return verdict


async def _judge_texts(
    line: RequestLine, old: Reply, new: Reply, servers: tuple[Send, Send], tolerance: float
) -> Verdict:
    difference = _first_difference(old, new)
    if difference is None:
        if old.endings() != new.endings():
            return Verdict(Outcome.DIFFERENT, [f"ending: {old.endings()} before, and {new.endings()} now"])
        return Verdict(Outcome.SAME)

    probe = ties.probe(line)
    probed = await asyncio.gather(*(send(probe) for send in servers))
    if ties.is_sampled(line):  # Servers draw other noise, even from one seed.
        if failed := [_status(reply) for reply in probed if reply.failed]:
            return Verdict(Outcome.NOT_COMPARED, [f"text: it is sampled, and a greedy copy got {failed[0]}"])
        difference = _first_difference(*probed)
        if difference is None:
            return Verdict(Outcome.SAME_WHEN_GREEDY)

    place, old_text, new_text = difference
    reasons = [f"text: {_show_parting(place, old_text, new_text)}"]
    evidence = [await _choices(line, reply, send, place) for reply, send in zip(probed, servers, strict=True)]
    written = ["".join(each.token.text for each in choices if not each.token.special) for choices in evidence]
    if all(evidence) and written[0] != written[1]:
        old_text, new_text = written  # As the model wrote them, with reasoning and calls in their own syntax.
    elif (prompt := _prompt(line)) and old_text.startswith(prompt) and new_text.startswith(prompt):
        old_text, new_text = old_text.removeprefix(prompt), new_text.removeprefix(prompt)

    found = (ties.gap_where_they_part(choices, old_text, new_text) for choices in evidence)
    gaps = {side: gap for side, gap in zip(_SIDES, found, strict=True) if gap is not None}
    reasons += [f"logprobs: {_show_gap(side, gap)}" for side, gap in gaps.items()]
    if not gaps:
        return Verdict(Outcome.DIFFERENT, [*reasons, "logprobs: neither server has any for that place"])
    return Verdict(Outcome.NEAR_TIE if max(gaps.values()) <= tolerance else Outcome.DIFFERENT, reasons)


async def _choices(line: RequestLine, probed: Reply, send: Send, place: Place) -> list[ties.Choice]:
    index = next((step for step in place if isinstance(step, int)), 0)
    choices = ties.choices_in(probed.body, index)
    if not choices and (native := ties.native_probe(line)):
        return ties.choices_in((await send(native)).body)
    return choices


def _first_difference(old: Reply, new: Reply) -> tuple[Place, str, str] | None:
    before, after = old.texts(), new.texts()
    for place in {**before, **after}:
        texts = before.get(place, ""), after.get(place, "")
        if not same_text(*texts, place):
            return place, *texts
    return None


def _prompt(line: RequestLine) -> str:
    body = line.body or {}
    prompt = body.get("inputs") or body.get("prompt")
    return prompt if isinstance(prompt, str) else ""


def _status(reply: Reply) -> str:
    if not reply.failed:
        return str(reply.status)
    body = reply.body[-1] if reply.is_stream and reply.body else reply.body
    return f"{reply.status} {json.dumps(body, ensure_ascii=False)[:160]}"


def _show_parting(place: Place, old: str, new: str) -> str:
    at = ties.shared_length(old, new)
    shared, before, after = old[max(at - _CONTEXT, 0) : at], old[at : at + _CONTEXT], new[at : at + _CONTEXT]
    return f"{spell(place)} parts at character {at}, after {shared!r}: {before!r} before, and {after!r} now"


def _show_gap(side: str, gap: float) -> str:
    if math.isinf(gap):
        return f"the {side} server does not have both tokens among its likeliest"
    return f"the {side} server has the two tokens {gap:.3f} apart"
