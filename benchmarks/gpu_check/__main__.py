"""Run the quick GPU tests, then time kernels and models with random weights. Each result is printed as it comes.

Every part has a process of its own and a time limit. First all of them rehearse side by side with the tests, which
compiles their kernels. Then they have the card one at a time.

Without a GPU, `--device cpu` runs the same code on tiny shapes in Triton's interpreter, which says nothing of speed.
"""

import argparse
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.pool import AsyncResult
from pathlib import Path

import torch

from benchmarks.gpu_check.timing import REAL, TINY, Figures, Part, Run, perform

PARTS = [
    Part("kernels:products", seconds=25),
    Part("kernels:attention", seconds=15),
    Part("models:dense", seconds=45),
    Part("models:reproducible", seconds=35),
    Part("models:experts", seconds=35),
    Part("models:hybrid", seconds=30),
    Part("models:head", seconds=30),
    Part("models:gpt_oss", seconds=35),
    Part("models:awq", seconds=30),
    Part("models:int4", seconds=30),
    Part("models:fp8", seconds=30),
    Part("models:baseline", seconds=25),
    Part("serving:server", seconds=120),
]
ON_REQUEST = [Part("kernels:gemlite", seconds=25)]
QUICK_TESTS = "published or start_up_check and bfloat16 or bits or asked_for"
SECONDS_TO_STOP = 5
NO_TESTS_RAN = 5  # pytest's exit status


@contextmanager
def running_tests() -> Iterator[subprocess.Popen[bytes]]:
    workers = min(4, (os.cpu_count() or 1) // 4)
    command = [sys.executable, "-m", "pytest", "integration-tests/test_gpu.py", "-v", f"-n{workers}", "-k", QUICK_TESTS]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True) as tests:
        try:
            yield tests
        finally:
            for request in (signal.SIGINT, signal.SIGKILL):  # The first lets the tests stop their servers.
                if tests.poll() is None:
                    os.killpg(tests.pid, request)
                    with suppress(subprocess.TimeoutExpired):
                        tests.wait(SECONDS_TO_STOP)


def check(parts: Sequence[Part], run: Run, seconds: float, with_tests: bool) -> list[str]:
    """Return what failed or ran out of time. Rehearsals and tests get half of `seconds`."""
    started, figures, failures = time.monotonic(), Figures(), []
    halfway, deadline = started + seconds / 2, started + seconds

    def fail(name: str, reason: str) -> None:
        failures.append(name)
        print(f"{name}: FAILED after {time.monotonic() - started:.0f} s: {reason}", flush=True)

    def collect(part: Part, result: AsyncResult[Figures], until: float, doing: str) -> Figures:
        try:
            return result.get(max(until - time.monotonic(), 0))
        except multiprocessing.TimeoutError:
            fail(part.name, f"out of time while {doing}")
        except Exception as error:
            fail(part.name, str(error.__cause__ or error))
        workers[part].terminate()
        return Figures()

    with ExitStack() as exits:
        workers = {part: exits.enter_context(multiprocessing.get_context("spawn").Pool(1)) for part in parts}
        rehearsal = replace(run, rehearsal=True)
        rehearsals = {part: workers[part].apply_async(perform, (part, rehearsal)) for part in parts}
        if with_tests:
            with running_tests() as tests:
                try:
                    if tests.wait(halfway - time.monotonic()) not in (0, NO_TESTS_RAN):
                        fail("tests", "see above. The figures below may be those of wrong kernels")
                except subprocess.TimeoutExpired:
                    fail("tests", "out of time")
        for part in parts:
            collect(part, rehearsals[part], halfway, "compiling")
        print(f"Prepared in {time.monotonic() - started:.0f} s.", flush=True)
        for part in [part for part in parts if part.name not in failures]:
            result = workers[part].apply_async(perform, (part, replace(run, figures=figures)))
            limit = time.monotonic() + part.seconds * seconds / Run.SECONDS
            figures |= collect(part, result, min(limit, deadline), "timing")
            workers[part].terminate()
    return failures


def main() -> None:
    names = [part.name for part in PARTS + ON_REQUEST]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=names, default=names[: len(PARTS)])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=Run.SECONDS, help="for everything; every limit scales with it")
    parser.add_argument("--layers", type=int, help="at most this many in a model, for a card of less than 32 GB")
    parser.add_argument("--batch", type=int, help="sequences in the comparison with transformers")
    parser.add_argument("--prompt", type=int, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, help="tokens to decode")
    parser.add_argument("--skip-tests", action="store_true")
    arguments = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // 4)))  # The parts share the cores.
    if arguments.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        card = "Triton's interpreter"
    elif torch.cuda.is_available():
        card = torch.cuda.get_device_name()
    else:
        sys.exit(f"torch {torch.__version__} sees no GPU. Check the driver, and that this is a CUDA build of torch.")
    given = {name: value for name in ("layers", "batch", "prompt", "tokens") if (value := getattr(arguments, name))}
    sizes = replace(TINY if arguments.device == "cpu" else REAL, **given)
    print(f"{card}, torch {torch.__version__}, {sizes.prompt}-token prompts, {sizes.tokens} decoded tokens", flush=True)
    parts = [part for part in PARTS + ON_REQUEST if part.name in arguments.parts]
    if failures := check(parts, Run(arguments.device, sizes), arguments.seconds, not arguments.skip_tests):
        sys.exit(f"Failed: {', '.join(failures)}. Triton keeps what it has compiled, so another run gets further.")


if __name__ == "__main__":
    main()
