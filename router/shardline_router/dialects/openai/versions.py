"""Which weights made which tokens of an answer."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from shardline_router.core.request import Token
from shardline_router.dialects.openai.replies import VersionSpan


def extend_spans(spans: list[VersionSpan], tokens: Sequence[Token]) -> list[VersionSpan]:
    """Add an answer's next tokens to its spans, and return those."""
    for version, run in groupby(tokens, attrgetter("weight_version")):
        end = spans[-1]["end"] if spans else 0
        if not spans or spans[-1]["version"] != version:
            spans.append({"version": version, "start": end, "end": end})
        spans[-1]["end"] += len(list(run))
    return spans
