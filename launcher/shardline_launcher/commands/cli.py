"""The commands `shardline` and `text-generation-launcher`."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from shardline_common.pooling import read_pooling
from shardline_common.process import inherited, logs
from shardline_common.process.errors import LaunchError
from shardline_common.settings import Options, RouterSettings
from shardline_common.speech import is_speech_model
from shardline_common.tenants import read_api_keys
from shardline_launcher.commands import batch, bench, check, compare
from shardline_launcher.config import host
from shardline_launcher.config.model_set import read_model_set, settle_models
from shardline_launcher.config.options import (
    ALL_ADDRESSES,
    DEFAULT_HOSTNAME_VARIABLE,
    UsageError,
    add_flags,
    read_options,
    settle,
    split_words,
)
from shardline_launcher.config.suggestions import explain_unrecognized
from shardline_launcher.processes.supervisor import supervising

logger = logging.getLogger(__name__)

_VARIABLES_NOTE = "Each flag also reads the environment variable of its name: --max-total-tokens is MAX_TOTAL_TOKENS."
_SERVE = "Download a model if need be, and serve it over HTTP."
_DOWNLOAD = "Fill the cache with what `shardline serve` needs for the same flags, and exit."
_CHECK = "Say how `shardline serve` would go with the same flags, without fetching weights; exit 1 if it would fail."
_BATCH = "Answer a file of requests in OpenAI's batch format, or go on with one that was interrupted."
_COMPARE = "Send a file of requests to two servers; exit 1 if their answers really differ."
_BENCH = "Measure a running server at several numbers of concurrent clients."
_SAGEMAKER_PORT = "8080"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shardline", description="A server for language models.")
    parser.add_argument("-V", "--version", action="version", version=f"shardline {version('shardline')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in {"serve": _SERVE, "download": _DOWNLOAD, "check": _CHECK, "batch": _BATCH}.items():
        _describe(commands.add_parser(name, help=summary, allow_abbrev=False), summary)
    for name in ("serve", "download", "check"):
        commands.choices[name].add_argument("model", nargs="?", metavar="MODEL_ID", help="The same as --model-id.")
        commands.choices[name].usage = "%(prog)s [MODEL_ID] [flags]"
    batch.add_flags(commands.choices["batch"])
    compare.add_flags(commands.add_parser("compare", help=_COMPARE, description=_COMPARE))
    bench.add_flags(commands.add_parser("bench", help=_BENCH, description=_BENCH))

    arguments, unrecognized = parser.parse_known_args(split_words(sys.argv[1:] if argv is None else argv))
    command = commands.choices[arguments.command]
    _refuse_unrecognized(command, unrecognized)
    if arguments.command == "bench":
        return bench.run(arguments)
    if arguments.command == "compare":
        return compare.run(arguments)
    if getattr(arguments, "model", None):
        if getattr(arguments, "model_id", arguments.model) != arguments.model:
            command.error(f"two models are named, {arguments.model!r} and --model-id {arguments.model_id!r}; give one")
        arguments.model_id = arguments.model
    return _run(command, arguments, os.environ)


def serve_main(argv: Sequence[str] | None = None) -> int:
    """`shardline serve` under TGI's name. Like TGI, it listens on all addresses by default."""
    words = split_words(sys.argv[1:] if argv is None else argv)
    environment = {DEFAULT_HOSTNAME_VARIABLE: ALL_ADDRESSES, **os.environ}
    # SageMaker starts an image with this one argument, and expects it on its own port.
    if words[:1] == ["serve"]:
        del words[0]
        environment.setdefault("SAGEMAKER_BIND_TO_PORT", _SAGEMAKER_PORT)
    parser = argparse.ArgumentParser(prog="text-generation-launcher", allow_abbrev=False)
    parser.add_argument("-V", "--version", action="version", version=f"shardline {version('shardline')}")
    _describe(parser, _SERVE, default_hostname=ALL_ADDRESSES)
    arguments, unrecognized = parser.parse_known_args(words, argparse.Namespace(command="serve"))
    _refuse_unrecognized(parser, unrecognized)
    return _run(parser, arguments, environment)


def _describe(parser: argparse.ArgumentParser, description: str, default_hostname: str | None = None) -> None:
    parser.usage = "%(prog)s [flags]"
    parser.description = f"{description} {_VARIABLES_NOTE}"
    add_flags(parser, default_hostname)


def _refuse_unrecognized(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    if words:
        known = [flag for action in parser._actions for flag in action.option_strings]
        parser.error(explain_unrecognized(words, known))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace, environment: Mapping[str, str]) -> int:
    if "models" in arguments and "model_id" in arguments:
        parser.error("--models names the models, each in its table; drop the model id")
    try:
        options, notices = read_options(arguments, environment)
    except UsageError as error:
        parser.error(str(error))
    if arguments.command == "check":
        return check.run(options, notices)
    inherited.normalize()
    descriptor = logs.STANDARD_OUTPUT
    if arguments.command == "batch":
        descriptor = logs.STANDARD_ERROR  # It may write its answers to standard output.
    logs.configure(options, "launcher", descriptor)
    try:
        if arguments.command == "download":
            _download(options, environment)
            return 0
        for notice in notices:
            logger.warning("%s", notice)
        if arguments.command == "batch":
            batch.run(arguments, options, environment)
        else:
            _serve(options, environment)
    except LaunchError as error:
        logger.error("%s", error)
        return 1
    return 0


def _download(options: Options, environment: Mapping[str, str]) -> None:
    # The machine that downloads need not be the one that serves, so its hardware and its group do not count.
    models = read_model_set(options) if options.models else [options]
    models = [settle(replace(model, nnodes=1, sharded=None), environment, gpus=0) for model in models]
    with supervising(models, environment, gpus=0) as supervisor:
        supervisor.handle_signals()
        supervisor.download()
    for model in models:
        logger.info("%s is ready to be served", model.model_id)


def _serve(options: Options, environment: Mapping[str, str]) -> None:
    if options.env:
        logger.info("Runtime environment", extra=host.describe(host.gpus_for(options, environment)))
    models = settle_models(options, environment)
    if models[0].node_rank == 0:
        if options.api_keys_file:
            read_api_keys(Path(options.api_keys_file))  # So that a bad file stops the launch before the download.
        port = host.check_port(options.hostname, options.port, "--port")
        models = [replace(model, port=port) for model in models]
    gpus = max(host.gpus_for(model, environment) for model in models)
    with supervising(models, environment, gpus) as supervisor:
        supervisor.handle_signals()
        supervisor.serve(on_ready=_announce)
    logger.info("Stopped")


def _announce(settings: RouterSettings) -> None:
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.hostname, settings.hostname)
    url = f"http://{host.authority(address, settings.port)}"
    if settings.models:
        logger.info("Serving the models of %s at %s", settings.models, url)
        logger.info("Try %s/playground, or list them at %s/v1/models", url, url)
        return
    page, route, arguments = _example(settings.model_path)
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.needs_key else ""
    curl = f"curl {url}{route}{key} {arguments}"
    logger.info("Serving %s at %s", settings.model_id, url)
    logger.info("Try %s%s, or: %s", url, page, curl)


def _example(model_path: str) -> tuple[str, str, str]:
    """A page to open, a route that this model answers, and curl's arguments for a body."""
    if is_speech_model(model_path):
        return "/docs", "/v1/audio/transcriptions", "-F file=@speech.mp3"
    pooling = read_pooling(model_path)
    if pooling is None:
        body = _json_body(inputs="The capital of France is", parameters={"max_new_tokens": 20})
        return "/playground", "/generate", body
    if pooling.reranks:
        documents = ["Bees dance.", "The ferry leaves at noon."]
        return "/docs", "/v1/rerank", _json_body(query="When is the boat?", documents=documents)
    if pooling.labels:
        return "/docs", "/predict", _json_body(inputs="The crossing was lovely.")
    return "/docs", "/v1/embeddings", _json_body(input="The ferry leaves at noon.")


def _json_body(**fields: object) -> str:
    return f"-H 'Content-Type: application/json' -d '{json.dumps(fields)}'"
