"""What one reply may hold. The grammar and the parser are both made from it, so they agree."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from shardline_router.chat.formats.description import NAME, CallFormat, Openings, Place, ReplyFormat
from shardline_router.chat.formats.markers import Markers, fixed_start


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyShape:
    form: ReplyFormat
    markers: Markers
    place: Place = Place.START
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The schema of the arguments of each function that may be called, by name."""
    call_required: bool = False
    parallel_calls: bool = True
    free_text: bool = True
    """The reply may be text in no particular format, and text may come before calls."""
    said_blanks: str = ""
    """The client has these already, at the end of the message that is continued, but the prompt does not."""

    @property
    def calls(self) -> CallFormat:
        assert self.form.calls is not None
        return self.form.calls

    def marker_ids(self) -> set[int]:
        """Tokens whose text the parser has to see, even if they are special."""
        form = self.form
        if not self.functions:
            at_start, after_thought = replace(form.at_start, calls=()), replace(form.after_thought, calls=())
            form = replace(form, at_start=at_start, after_thought=after_thought, in_text=Openings(), calls=None)
        token_ids = self.markers.token_ids
        parts = (part for pattern in set(_patterns(form)) for part in self.markers.split(pattern))
        return {token_ids[part] for part in parts if part in token_ids}

    def call_openings(self, openings: Openings) -> tuple[str, ...]:
        """Those of `openings.calls` that are allowed, and are not taken by way of free text."""
        if not self.functions:
            return ()
        if not self.free_text:
            return openings.calls or self.form.at_start.calls
        if openings.text_is_bare:
            return ()
        return tuple(opening for opening in openings.calls if not opening.startswith(openings.text))

    def triggers(self, opening: str) -> list[str]:
        """What ends free text and begins `opening`. If it has no marker, a function's name must tell."""
        opening = opening.lstrip()
        if trigger := self.markers.trigger(opening):
            return [trigger]
        if (fixed := fixed_start(opening)) != opening:
            return [fixed]
        after_name = self.calls.after_name[0]
        return [opening + name + fixed_start(after_name.replace(NAME, name)) for name in self.functions]


def _patterns(value: object) -> Iterator[str]:
    """Every string in a description."""
    if is_dataclass(value):
        value = tuple(getattr(value, each.name) for each in fields(value))
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _patterns(item)
