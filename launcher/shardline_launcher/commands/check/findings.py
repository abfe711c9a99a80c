"""What a check has found, and how it is printed."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardline_common.process.errors import LaunchError


class Findings(logging.Handler):
    def __init__(self, notices: Sequence[str]) -> None:
        super().__init__(logging.WARNING)
        self.facts: dict[str, str] = {}
        self.notices = list(notices)
        self.refusals: list[str] = []

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Note what would end the launch, and go on after the block."""
        try:
            yield
        except LaunchError as error:
            self.refusals.append(str(error))

    @contextmanager
    def collecting_warnings(self) -> Iterator[None]:
        logging.root.addHandler(self)
        try:
            yield
        finally:
            logging.root.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("shardline") and record.getMessage() not in self.notices:
            self.notices.append(record.getMessage())

    def to_text(self) -> str:
        rows = [*self.facts.items()]
        rows += [("Notice", text) for text in self.notices]
        rows += [("Refused", text) for text in self.refusals]
        verdict = "The launch would fail." if self.refusals else "Nothing here would stop the launch."
        return "\n".join([*(f"{label:<10}{text}" for label, text in rows), "", verdict])

    def to_json(self) -> str:
        facts = {label.lower().replace(" ", "_"): text for label, text in self.facts.items()}
        return json.dumps({**facts, "notices": self.notices, "refusals": self.refusals})
