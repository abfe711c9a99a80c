"""What a kind of speculator implements, what it is loaded from, and the acceptance rate that all kinds track."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from shardline_common.settings import ShardSettings
from shardline_shard.execution.futures import Futures
from shardline_shard.execution.generation import Sample
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.layers.cache import CacheSpec
from shardline_shard.models.families.llama import Llama
from shardline_shard.models.interface import Model
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Ops
from shardline_shard.parallel import Group


class Speculator(ABC):
    """Proposes draft tokens. Only rank 0 has one."""

    name: str
    """As `/info` reports it."""
    drafts_ahead = False
    """Whether it can draft for a chunk whose token is a placeholder, while the last step is still on the device."""

    def backlog(self, sequence: Sequence) -> int:
        """Return how many tokens the speculator would have to prefill before it could draft for `sequence`."""
        return 0

    @abstractmethod
    def acceptance_probabilities(self, sequence: Sequence, limit: int) -> list[float]:
        """For up to `limit` drafts, estimate the probability that each is accepted together with all before it.

        This runs for every sequence in every step, so it must be cheap. An empty list means no drafts.
        """

    @abstractmethod
    def draft(self, chunks: list[Chunk], counts: list[int], futures: Futures) -> list[list[int]]:
        """Propose up to `counts[i]` tokens to follow `chunks[i]`, whose probabilities were just asked for.

        Drafts that are on the device go into `futures`, and their placeholders are returned.
        """

    def observe(self, sequence: Sequence, drafts: list[int], tokens: list[int]) -> None:  # noqa: B027
        """Learn that a step verified `drafts` of its own, and appended `tokens`."""

    def read_states(self, chunks: list[Chunk], accepted: list[list[Sample]], hidden: Tensor) -> None:  # noqa: B027
        """Take a finished step: the chunks that sampled, their tokens, and the hidden states of all their samples."""

    def drop_captures(self) -> None:  # noqa: B027
        """Forget the graphs of any model that was made from the target's checkpoint. See `Runner.drop_captures`."""

    def warm_up(self, dummy: Chunk, batch_size: int) -> None:  # noqa: B027
        """Capture graphs, and reach the peak device memory of drafting for `batch_size` copies of the row `dummy`."""


class NoSpeculator(Speculator):
    """With `--speculate 0`, when only the requests' own predictions are drafted."""

    name = ""

    def acceptance_probabilities(self, sequence: Sequence, limit: int) -> list[float]:
        return []

    def draft(self, chunks: list[Chunk], counts: list[int], futures: Futures) -> list[list[int]]:
        return [[] for _ in chunks]


@dataclass(frozen=True, slots=True)
class Target:
    """The model to draft for, and what a speculator needs to load weights of its own."""

    settings: ShardSettings
    model: Model
    ops: Ops
    group: Group
    family: Llama | None = None
    """What built the model, if it is a native decoder. It keeps the checkpoint open, so no speculator may keep it."""
    loader_type: type[Loader] = Loader
    """Loads another checkpoint the way that the model was loaded: for real, or in a dry run."""


@dataclass(frozen=True, slots=True)
class LoadedSpeculator:
    """A speculator whose weights are loaded. It is built later, because the KV cache takes the memory they leave."""

    build: Callable[[Runner], Speculator]
    """Takes the target's runner, which has the cache. On a GPU it is first called for a trial cache."""
    caches: tuple[CacheSpec, ...] = ()
    """The layers that the speculator adds to the KV cache."""


class AcceptanceRate:
    """One sequence's moving average of correct drafts, at each level.

    Consecutive drafts are at consecutive levels, and the last level stands for all higher ones. For a model the level
    is the draft's depth. For prompt lookup it is the length of the match.
    """

    PRIOR_WEIGHT = 2.0
    """How many observations a prior counts as."""
    MIN_PROBABILITY = 0.05

    def __init__(self, priors: tuple[float, ...], decay: float = 0.95) -> None:
        self._decay = decay
        self._rates = list(priors)
        self._weights = [self.PRIOR_WEIGHT] * len(priors)

    def probabilities(self, first_level: int, count: int) -> list[float]:
        """Return the cumulative acceptance probabilities of up to `count` drafts, without the negligible ones."""
        probabilities = []
        probability = 1.0
        last_level = len(self._rates) - 1
        for level in range(first_level, first_level + count):
            probability *= self._rates[min(level, last_level)]
            if probability < self.MIN_PROBABILITY:
                break
            probabilities.append(probability)
        return probabilities

    def record(self, first_level: int, drafts: list[int], tokens: list[int]) -> int:
        """Score `drafts` against the `tokens` that came, up to the first miss. Return how many were correct."""
        for index, (draft, token) in enumerate(zip(drafts, tokens, strict=False)):
            level = min(first_level + index, len(self._rates) - 1)
            weight = self._weights[level] * self._decay + 1
            self._weights[level] = weight
            if draft != token:
                self._rates[level] -= self._rates[level] / weight
                return index
            self._rates[level] += (1 - self._rates[level]) / weight
        return min(len(drafts), len(tokens))
