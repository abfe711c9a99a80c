"""Throughput with a different adapter for each of 16 users, against the base model: `python -m benchmarks.adapters`.

The workload is the race's `crowd`. Each round draws 16 adapters that are not loaded, and then uses them again.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import aiohttp
import torch
from safetensors.torch import save_file
from tqdm import trange

from benchmarks.race.models import HUB_IDS, model_path
from benchmarks.race.work import CROWD, SAMPLED, Client
from shardline_shard.weights.checkpoint import Checkpoint
from tests.server import launch

RANK = 16
NEW_TOKENS = 64
TARGET = 0.85
ALL_LAYERS = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"


def write_adapters(model: Path, directory: Path, count: int, layers: Sequence[str]) -> None:
    """Write random adapters, weak enough that the model's text stays of the same kind."""
    checkpoint = Checkpoint(model)
    shapes = {name.removesuffix(".weight"): checkpoint.shape(name) for name in checkpoint if name.endswith(".weight")}
    shapes = {module: shape for module, shape in shapes.items() if module.rpartition(".")[2] in layers}
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": layers}
    generator = torch.Generator().manual_seed(0)
    for index in trange(count, desc="writing adapters", leave=False, disable=None):
        tensors = {
            f"base_model.model.{module}.lora_{half}.weight": (torch.randn(shape, generator=generator) / 100).bfloat16()
            for module, (outputs, inputs) in shapes.items()
            for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
        }
        (directory / str(index)).mkdir()
        (directory / str(index) / "adapter_config.json").write_text(json.dumps(config))
        save_file(tensors, directory / str(index) / "adapter_model.safetensors")


async def crowd(client: Client, models: Sequence[str]) -> float:
    async def ask(length: int, model: str) -> None:
        async with client.post(client.words(length), NEW_TOKENS, model=model, **SAMPLED) as response:
            reply = await response.json()
        # An unknown name would be served by the base model, and look fast.
        if reply["model"] != model or reply["usage"]["completion_tokens"] != NEW_TOKENS:
            raise RuntimeError(f"asked {model} for {NEW_TOKENS} tokens, and got {reply}")

    start = time.perf_counter()
    await asyncio.gather(*(ask(length, model) for length, model in zip(CROWD, models, strict=True)))
    return len(CROWD) * NEW_TOKENS / (time.perf_counter() - start)


async def measure(url: str, base: str, adapters: int, rounds: int) -> list[tuple[float, float, float]]:
    """Return tokens per second for each round: the base model's, with loading, and with the adapters loaded."""
    results = []
    chosen: list[str] = []
    async with aiohttp.ClientSession() as http:
        client = Client(http, url, seed=0)
        await client.seconds(client.words(16), new_tokens=8)
        for _ in range(rounds):
            chosen = client.random.sample(
                [name for name in map(str, range(adapters)) if name not in chosen], len(CROWD)
            )
            plain = await crowd(client, [base] * len(CROWD))
            results.append((plain, await crowd(client, chosen), await crowd(client, chosen)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=HUB_IDS, default="360m")
    parser.add_argument("--adapters", type=int, default=200, help="on disk, at least 32; 17 MB each by default")
    parser.add_argument("--layers", default=ALL_LAYERS, help="those that the adapters change")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = model_path(options.model)
    with tempfile.TemporaryDirectory() as directory:
        write_adapters(model, Path(directory), options.adapters, options.layers.split(","))
        with launch(model, "--lora-adapter-dir", directory) as server:
            rounds = asyncio.run(measure(server.url, server.get("/info")["model_id"], options.adapters, options.rounds))

    names = ("Base model", "16 adapters, read from disk", "16 adapters, already loaded")
    shares = [statistics.median(rates[index] / rates[0] for rates in rounds) for index in range(len(names))]
    print("| | Tokens/s | Share of the base model's |\n|---|---|---|")
    for name, rates, share in zip(names, zip(*rounds, strict=True), shares, strict=True):
        print(f"| {name} | {statistics.median(rates):.1f} | {share:.0%} |")
    if min(shares) < TARGET:
        raise SystemExit(f"Below the target of {TARGET:.0%}.")


if __name__ == "__main__":
    main()
