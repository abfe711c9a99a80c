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
        self.models: dict[str, Findings] = {}
        """With `--models`, what was found about each."""

    @property
    def failing_models(self) -> list[str]:
        return [name for name, own in self.models.items() if own.refusals]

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
        lines = self._lines()
        for name, own in self.models.items():
            lines += ["", f"[{name}]", *own._lines()]
        verdict = "Nothing here would stop the launch."
        if self.refusals:
            verdict = "The launch would fail."
        elif self.failing_models:
            verdict = f"These models would fail: {', '.join(self.failing_models)}."
        return "\n".join([*lines, "", verdict])

    def to_json(self) -> str:
        fields = self._fields()
        if self.models:
            fields["tables"] = {name: own._fields() for name, own in self.models.items()}
        return json.dumps(fields)

    def _own_notices(self) -> list[str]:
        """A warning about one model reaches the set's findings too."""
        return [text for text in self.notices if not any(text in own.notices for own in self.models.values())]

    def _lines(self) -> list[str]:
        rows = [*self.facts.items()]
        rows += [("Notice", text) for text in self._own_notices()]
        rows += [("Refused", text) for text in self.refusals]
        return [f"{label:<10}{text}" for label, text in rows]

    def _fields(self) -> dict[str, object]:
        facts = {label.lower().replace(" ", "_"): text for label, text in self.facts.items()}
        return {**facts, "notices": self._own_notices(), "refusals": self.refusals}
