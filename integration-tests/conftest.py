"""Real checkpoints from the Hub, and one server that tests share."""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from shardline_common.process.errors import LaunchError
from shardline_common.settings import DEFAULT_MODEL
from shardline_launcher.prepare.download import MODEL_WEIGHTS, Repository
from tests.server import Server, launch


@pytest.fixture(scope="session")
def hub_model() -> Callable[[str], Path]:
    """Download a model and return its directory. Without the Hub the test is skipped, or under CI fails."""

    @functools.cache
    def fetch(model_id: str) -> Path:
        try:
            repository = Repository.open(model_id)
            repository.fetch_weights(MODEL_WEIGHTS)
        except LaunchError as error:
            if os.environ.get("CI"):
                pytest.fail(str(error))
            pytest.skip(str(error))
        return repository.path

    return fetch


@pytest.fixture(scope="session")
def smollm(hub_model: Callable[[str], Path]) -> Iterator[Server]:
    """The default model with default flags. Tests must leave it idle and alive."""
    hub_model(DEFAULT_MODEL)
    with launch(DEFAULT_MODEL) as server:
        yield server
