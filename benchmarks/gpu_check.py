"""Run the GPU tests, then time decoding of a model with random weights against the card's bandwidth and transformers.

Without a GPU, `--shape tiny --batch 2 --prompt 4 --tokens 3 --device cpu` runs the same code in Triton's interpreter,
which shows that it works and nothing about speed.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

from shardline_common.settings import ShardSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.engine import Engine
from shardline_shard.engine.overlap import run_overlapped
from shardline_shard.models.registry import load_model
from shardline_shard.ops.select import device_name, select_device, select_dtype
from shardline_shard.parallel import Group
from shardline_shard.server.assembly import Assembly
from shardline_shard.server.memory import start_engine

BANDWIDTH_TARGET, TRANSFORMERS_TARGET = 0.8, 3.0
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
# The 7B shape is Mistral's.
SHAPES = {"7b": (32000, 4096, 14336, 32, 32, 8), "tiny": (256, 32, 64, 1, 2, 1)}
REPEATS = 3
NO_TESTS_RAN = 5  # pytest's exit status


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt: int
    tokens: int
    """Timed, after the one that the prompt's own step gives."""

    def prompts(self, vocabulary: int) -> torch.Tensor:
        return torch.randint(vocabulary, (self.batch, self.prompt), generator=torch.Generator().manual_seed(0))


def best_seconds(run: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def measure_bandwidth(device: torch.device) -> float:
    """Bytes a second: the better of reading and of copying a buffer far larger than any cache."""
    source = torch.ones(2**29 if device.type == "cuda" else 2**22, device=device)
    target = torch.empty_like(source)
    read = best_seconds(lambda: [source.sum() for _ in range(10)], device)
    copy = best_seconds(lambda: [target.copy_(source) for _ in range(10)], device)
    return 10 * source.nbytes * max(1 / read, 2 / copy)


def random_model(shape: str, device: torch.device, dtype: torch.dtype) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = dict(zip(SIZES, SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=32768, eos_token_id=None, pad_token_id=0)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def bytes_per_token(model: Any, workload: Workload) -> float:
    """What a decode step of one sequence has to read: every weight but the embeddings, and its keys and values."""
    config, embeddings = model.config, model.get_input_embeddings().weight
    weights = sum(parameter.nbytes for parameter in model.parameters()) - embeddings.nbytes
    per_key = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * embeddings.itemsize
    return float(weights + per_key * (workload.prompt + workload.tokens / 2))


def transformers_speed(model: Any, workload: Workload) -> float:
    """Decoded tokens a second of `generate` with its defaults, less the time of the prompt."""
    prompts = workload.prompts(model.config.vocab_size).to(model.device)
    generate = partial(model.generate, prompts, attention_mask=torch.ones_like(prompts), do_sample=False)
    first, whole = (best_seconds(partial(generate, max_new_tokens=n), model.device) for n in (1, 1 + workload.tokens))
    return workload.batch * workload.tokens / (whole - first)


def decode_seconds(engine: Engine, workload: Workload) -> float:
    """Read the prompts, then time the engine's steps as a shard runs them, with staging, sampling and the reply."""
    ids = range(workload.batch)
    blocks = -(-(workload.prompt + workload.tokens) // engine.runner.ops.block_size)
    if blocks * workload.batch > engine.runner.cache.sizes[0]:
        sys.exit("The KV cache is too small for this workload; lower --batch, --prompt or --tokens.")
    for index, prompt in enumerate(workload.prompts(engine.runner.model.spec.vocab_size).tolist()):
        limits = pb.Limits(max_new_tokens=1 + workload.tokens)
        admit = pb.Admit(request_id=index, token_ids=prompt, prompt_length=len(prompt), limits=limits)
        grant = pb.Grant(request_id=index, max_rows=len(prompt), new_blocks=range(index * blocks, (index + 1) * blocks))
        engine.step(pb.StepRequest(admit=[admit], grants=[grant]))
    step = pb.StepRequest(grants=[pb.Grant(request_id=index, max_rows=1) for index in ids])
    started = time.perf_counter()
    replies = list(run_overlapped(engine, repeat(step, workload.tokens)))
    seconds = time.perf_counter() - started
    engine.step(pb.StepRequest(release=ids))
    generations = [generation for reply in replies for generation in reply.generations]
    if sum(len(generation.tokens.ids) for generation in generations) != workload.batch * workload.tokens:
        sys.exit(f"Some sequences ended early: {[generation.error for generation in generations if generation.error]}")
    return seconds


def shardline_speed(engine: Engine, workload: Workload) -> float:
    return workload.batch * workload.tokens / min(decode_seconds(engine, workload) for _ in range(REPEATS))


def load_engine(settings: ShardSettings, device: torch.device, dtype: torch.dtype) -> Engine:
    from shardline_shard.ops.cuda import TritonOps

    ops, group = TritonOps(device, dtype), Group()
    return start_engine(Assembly(settings, load_model(settings, ops, group), ops, group))


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def measure(arguments: argparse.Namespace, directory: str) -> None:
    solo, crowd = (Workload(batch, arguments.prompt, arguments.tokens) for batch in (1, arguments.batch))
    # Drafts would spread one reading of the weights over several tokens.
    settings = ShardSettings(
        model_path=directory,
        tokenizer_path="",
        device=arguments.device,
        speculate=0,
        max_total_tokens=arguments.prompt + arguments.tokens + 1,
        max_batch_prefill_tokens=max(arguments.prompt, arguments.batch),
        max_batch_size=arguments.batch,
    )
    device = select_device(settings)
    dtype = select_dtype(settings, device, torch.float32)
    bandwidth = measure_bandwidth(device)
    release_memory()
    print("Timing transformers, and then shardline. This takes a few minutes.", file=sys.stderr)
    model = random_model(arguments.shape, device, dtype)
    theirs, step_bytes = transformers_speed(model, crowd), bytes_per_token(model, solo)
    model.save_pretrained(directory, max_shard_size="2GB")
    del model
    release_memory()

    engine = load_engine(settings, device, dtype)
    alone, together = shardline_speed(engine, solo), shardline_speed(engine, crowd)
    print(f"{device_name(device)} ({engine.runner.ops.instruction_set}), torch {torch.__version__}, {dtype}")
    print(f"{arguments.shape} shape, {arguments.prompt}-token prompts, {arguments.tokens} decoded tokens")
    print(f"memory bandwidth: {bandwidth / 1e9:.0f} GB/s")
    share = alone * step_bytes / bandwidth
    print(f"batch 1: {alone:.1f} tokens/s, {share:.0%} of bandwidth (target {BANDWIDTH_TARGET:.0%})")
    print(
        f"batch {crowd.batch}: {together:.1f} tokens/s, {together / theirs:.2f}x the {theirs:.1f} of transformers "
        f"(target {TRANSFORMERS_TARGET:.0f}x)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, default=32, help="sequences in the comparison with transformers")
    parser.add_argument("--prompt", type=int, default=256, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=128, help="tokens to decode")
    parser.add_argument("--skip-tests", action="store_true")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Check the driver, and that this is a CUDA build of torch.")
    if not arguments.skip_tests:
        tests = [sys.executable, "-m", "pytest", "integration-tests/test_gpu.py"]
        status = subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode
        if status and not (arguments.device == "cpu" and status == NO_TESTS_RAN):
            sys.exit("The GPU tests failed, so no speed is measured.")
    with tempfile.TemporaryDirectory(prefix="shardline-gpu-check-") as directory:
        measure(arguments, directory)


if __name__ == "__main__":
    main()
