"""How a flag is declared, and the readers of its value. Each reader raises ValueError with what it expected."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any

from shardline_common.process.logs import LEVELS


@dataclass(frozen=True)
class Flag:
    default: Any
    help: str
    read: Callable[[str], Any] | None
    """None for a switch, which takes no value on the command line."""
    short: str | None = None
    overriding_variables: tuple[str, ...] = ()
    """A platform's names for it, which win over the variable of the flag's own name."""
    own_variable: bool = True
    repeatable: bool = False
    secret: bool = False
    """Only the router is told, and no message shows it."""
    agreed: bool = False
    """Shards depend on it, so all nodes of a group must give it the same value."""

    def variables(self, name: str) -> tuple[str, ...]:
        """The environment variables to look at, in order."""
        return (*self.overriding_variables, name.upper()) if self.own_variable else ()


def flag(default: Any, read: Callable[[str], Any] | None, help: str, **details: Any) -> Any:
    declared = Flag(default, help, read, **details)
    return field(default_factory=lambda: copy(default), repr=not declared.secret, metadata={"flag": declared})


def switch(help: str, **details: Any) -> Any:
    return flag(False, None, help, **details)


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(group: type) -> dict[str, Flag]:
    return {entry.name: entry.metadata["flag"] for entry in fields(group) if "flag" in entry.metadata}


def integer(least: int, most: int | None = None) -> Callable[[str], int]:
    expected = f"an integer of at least {least}" if most is None else f"an integer from {least} to {most}"

    def read(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least or (most is not None and int(text) > most):
            raise ValueError(f"expected {expected}")
        return int(text)

    return read


positive = integer(1)
natural = integer(0)
port_number = integer(0, 65535)


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("expected a number")
    return value


def positive_number(text: str) -> float:
    if number(text) <= 0:
        raise ValueError("expected a number above 0")
    return number(text)


def fraction(text: str) -> float:
    if not 0 < number(text) <= 1:
        raise ValueError("expected a number above 0 and at most 1")
    return number(text)


def boolean(text: str) -> bool:
    if text.lower() in ("true", "1", "yes", "on"):
        return True
    if text.lower() in ("false", "0", "no", "off"):
        return False
    raise ValueError("expected true or false")


@dataclass(frozen=True)
class OneOf:
    choices: tuple[str, ...]

    def __call__(self, text: str) -> str:
        if text not in self.choices:
            raise ValueError(f"expected one of {', '.join(self.choices)}")
        return text


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


@dataclass(frozen=True)
class SomeOf:
    choices: tuple[str, ...]

    def __call__(self, text: str) -> list[str]:
        return sorted(set(map(OneOf(self.choices), comma_list(text))))


def graph_sizes(text: str) -> list[int]:
    """Read batch sizes; `0` stands for none."""
    return sorted({natural(item) for item in comma_list(text)} - {0})


def level(text: str) -> str:
    """Read a level, or a filter expression as TGI takes it (`info,h2=off`), of which the general level counts."""
    directives = comma_list(text.lower())
    general = [directive for directive in directives if directive in LEVELS]
    if general:
        return general[-1]
    specific = [directive.partition("=")[2] for directive in directives]
    if not specific or not set(specific) <= LEVELS.keys():
        raise ValueError(f"expected one of {', '.join(LEVELS)}")
    return min(specific, key=LEVELS.__getitem__)
