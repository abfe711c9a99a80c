"""The router process: connect to the shards, serve until told to stop, drain."""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable
from dataclasses import asdict
from pathlib import Path

import uvloop

from shardline_common.process import inherited, lifeline, logs
from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import calm_collector, return_freed_memory_when_idle, share_one_heap
from shardline_common.settings import RouterSettings
from shardline_router.core.workers import favor_event_loop
from shardline_router.dialects.app import build_app
from shardline_router.http.server import serving
from shardline_router.service.models import Models
from shardline_router.service.served import ServedModel

logger = logging.getLogger(__name__)


async def run(settings: RouterSettings) -> None:
    async with Models([ServedModel(each) for each in read_model_settings(settings)]) as models:
        if models.failure:
            raise LaunchError(models.failure)
        await serve(models)
        if models.failure:
            raise LaunchError(f"The server cannot go on: {models.failure.removesuffix('.')}.")


def read_model_settings(settings: RouterSettings) -> list[RouterSettings]:
    if not settings.model_set_file:
        return [settings]
    path = Path(settings.model_set_file)
    each_model = json.loads(path.read_text())
    path.unlink()  # It has the API key.
    return [RouterSettings(**fields) for fields in each_model]


async def serve(models: Models) -> None:
    # Until now there was nothing to drain, and the signals had their default effect.
    stop = asyncio.Event()

    def on_signal() -> None:
        if stop.is_set():  # The launcher signals again when the drain's time is up.
            models.cut_off()
        stop.set()

    for number in inherited.stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    async with serving(build_app(models), models.settings):
        calm_collector()
        favor_event_loop()
        return_freed_memory_when_idle()
        for model in models:
            if model.service:
                logger.info("Connected", extra={"model": model.name, **asdict(model.service.limits)})
        lifeline.report_ready()
        await first_of(stop.wait(), models.failed())
        if not models.failure:
            logger.info("Draining: finishing the requests that were accepted")
            await first_of(models.drain(), models.failed())


async def first_of(*waits: Awaitable[object]) -> None:
    _, pending = await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()


def main() -> None:
    share_one_heap()
    lifeline.exit_with_launcher()
    settings = RouterSettings.from_environment()
    logs.configure(settings, "router")
    # Each text is encoded on a worker thread already; a second pool would only take cores from the model.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with lifeline.reporting_failure():
        uvloop.run(run(settings))


if __name__ == "__main__":
    main()
