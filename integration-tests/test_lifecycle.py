"""Processes that die, hang or are told to stop, on one node and on two."""

import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.adapters import tiny_adapter
from tests.checkpoints import tiny_checkpoint
from tests.server import SERVE, events, free_port, launch, start
from tests.vision import encoded, markup, picture, tiny_vision_checkpoint

SECRET = {"SHARDLINE_GROUP_SECRET": "open sesame"}
ENDLESS = {"inputs": "Once", "parameters": {"max_new_tokens": 60_000, "ignore_eos": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"), max_position_embeddings=65_536)


def answer(server):
    details = server.generate("The tide turns", max_new_tokens=24, ignore_eos=True)["details"]
    return [token["id"] for token in details["tokens"]]


def family(*servers):
    return [process for server in servers for process in psutil.Process(server.process.pid).children(recursive=True)]


def assert_gone(processes, within=10):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert processes
    deadline = time.monotonic() + within
    while survivors := list(filter(alive, processes)):
        assert time.monotonic() < deadline, f"left behind: {survivors}"
        time.sleep(0.05)


def errors(server):
    return [line for line in server.logs.splitlines() if " ERROR launcher" in line]


@contextmanager
def group(model, *flags):
    """Node 1 starts first, so it has to wait for node 0."""
    flags = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), *flags)
    with (
        launch(model, *flags, "--node-rank", 1, env=SECRET, wait=False) as worker,
        launch(model, *flags, env=SECRET, wait=False) as leader,
    ):
        yield leader, worker


def streamed(server, bodies, disturb=lambda: None):
    """The ids and logprobs of each body's answer. `disturb` is called when all are under way."""
    with ExitStack() as stack:
        streams = [events(stack.enter_context(server.open("/generate_stream", body))) for body in bodies]
        firsts = [next(stream) for stream in streams]
        disturb()
        return [
            [(event["token"]["id"], event["token"]["logprob"]) for event in (first, *stream)]
            for first, stream in zip(firsts, streams, strict=True)
        ]


def long_answer(inputs="Once", **parameters):
    return {"inputs": inputs, "parameters": {"max_new_tokens": 200, "ignore_eos": True, **parameters}}


def test_answers_survive_a_dead_shard_until_deaths_keep_coming(model, tmp_path):
    adapter = tiny_adapter(model, tmp_path / "adapter")
    bodies = [
        long_answer(grammar={"type": "regex", "value": "([a-z]{3} [0-9]{2},){999}"}),
        long_answer(adapter_id="tuned"),
        long_answer(do_sample=True, seed=7, repetition_penalty=1.2),
    ]
    flags = ("--num-shard", 2, "--threads", 1, "--max-shard-restarts", 1, "--lora-adapters", f"tuned={adapter}")
    with launch(model, *flags) as server:
        expected, cache_blocks = streamed(server, bodies), server.metrics()["shardline_kv_blocks"]
        first_rank = server.children("shardline_shard")[0]
        lost = [*server.children("shardline_shard"), *first_rank.children(recursive=True)]

        assert streamed(server, bodies, first_rank.kill) == expected
        assert "preemptions=1" in server.logs and "Shard 0 was killed" in server.logs
        metrics = server.metrics()
        assert (metrics["shardline_shard_restarts_total"], metrics["shardline_kv_blocks"]) == (1, cache_blocks)
        assert server.is_healthy()
        assert_gone(lost)

        with server.open("/generate_stream", ENDLESS) as response:
            stream, processes = events(response), family(server)
            next(stream)
            server.children("shardline_shard")[1].kill()
            assert "--max-shard-restarts" in list(stream)[-1]["error"]
        assert not server.is_healthy()
        assert server.process.wait(10) == 1
        assert_gone(processes, within=1)
        assert len(errors(server)) == 1


@pytest.mark.long
def test_without_restarts_a_hung_shard_ends_the_stream_and_the_server(model):
    flags = ("--step-timeout", 3, "--max-shard-restarts", 0)
    with launch(model, *flags) as server, server.open("/generate_stream", ENDLESS) as response:
        stream, processes = events(response), family(server)
        next(stream)
        server.children("shardline_shard")[0].suspend()

        server.open("/live").close()
        assert "error" in list(stream)[-1]
        assert server.process.wait(10) == 1
        assert_gone(processes, within=1)


@pytest.mark.long
def test_nothing_outlives_a_killed_launcher_and_the_same_command_starts_again(model):
    port, flags = free_port(), ("--shard-uds-path", f"/tmp/shardline-test-{os.getpid()}")
    try:
        for moment in ("loading", "serving", "with a stopped shard"):
            with launch(model, *flags, port=port, wait=moment != "loading") as server:
                server.wait_for(lambda: server.children("shardline_router"))
                processes = family(server)
                if moment != "loading":
                    assert len(answer(server)) == 24
                if moment == "with a stopped shard":
                    server.children("shardline_shard")[0].suspend()
                server.process.kill()
                assert_gone(processes)
    finally:
        for directory in Path("/tmp").glob(f"shardline-test-{os.getpid()}-*"):
            shutil.rmtree(directory)


def test_a_signal_while_loading_stops_everything_cleanly(model):
    with launch(model, wait=False) as server:
        server.wait_for(lambda: server.children("shardline_router"))
        processes = family(server)
        server.process.send_signal(signal.SIGINT)

        assert server.process.wait(10) == 0
        assert_gone(processes, within=1)
        assert "Traceback" not in server.logs
        assert not list(server.log_path.parent.glob("shardline-*"))


def test_a_drain_ends_at_its_time_limit(model):
    with launch(model, "-g", 1) as server, server.open("/generate_stream", ENDLESS) as response:
        stream, processes = events(response), family(server)
        next(stream)
        server.process.terminate()

        assert "--graceful-termination-timeout" in list(stream)[-1]["error"]
        assert server.process.wait(10) == 0
        assert "--graceful-termination-timeout" in server.logs
        assert_gone(processes, within=1)


def test_two_nodes_give_the_tokens_of_one_shard_and_drain_together(model):
    with group(model) as (leader, worker), launch(model) as single, ThreadPoolExecutor() as pool:
        leader.wait_until_ready()
        assert leader.get("/info")["num_shard"] == 2
        assert answer(leader) == answer(single)

        # Two servers on one host share nothing, and one node alone listens on nothing but its HTTP port.
        for server in (leader, single):
            (directory,) = server.log_path.parent.glob("shardline-*")
            assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        sockets = [connection for process in family(single) for connection in process.net_connections()]
        assert {connection.laddr.port for connection in sockets if connection.status == "LISTEN"} == {single.port}

        running = pool.submit(leader.generate, "Once", max_new_tokens=200, ignore_eos=True)
        leader.wait_for(lambda: leader.metrics()["tgi_batch_current_size"] or running.done())
        # As when Kubernetes deletes both pods.
        worker.process.terminate()
        leader.process.terminate()
        assert running.result()["details"]["generated_tokens"] == 200
        assert (leader.process.wait(10), worker.process.wait(10)) == (0, 0), leader.logs + worker.logs


@pytest.mark.long
def test_an_answer_about_an_image_survives_a_dead_shard_on_another_node(tmp_path):
    bodies = [long_answer(f"{markup(encoded(picture()))} What is this?")]
    with group(tiny_vision_checkpoint(tmp_path), "--threads", 1) as (leader, worker):
        leader.wait_until_ready()
        expected = streamed(leader, bodies)

        assert streamed(leader, bodies, worker.children("shardline_shard")[0].kill) == expected
        assert leader.metrics()["shardline_shard_restarts_total"] == 1


@pytest.mark.long
def test_a_pipeline_stage_on_each_node_gives_the_answers_of_one_shard_and_survives_a_death(model):
    bodies = [long_answer(), long_answer(do_sample=True, seed=7)]
    with launch(model, "--threads", 1) as single:
        expected = streamed(single, bodies)
    with group(model, "--threads", 1, "--pipeline-parallel-size", 2) as (leader, worker):
        leader.wait_until_ready()
        assert streamed(leader, bodies, worker.children("shardline_shard")[0].kill) == expected
        assert leader.metrics()["shardline_shard_restarts_total"] == 1
        worker.process.terminate()
        leader.process.terminate()
        assert (leader.process.wait(10), worker.process.wait(10)) == (0, 0), leader.logs + worker.logs


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("moment", ["loading", "serving"])
@pytest.mark.long
def test_killing_either_node_ends_both(model, victim, moment):
    with group(model) as nodes:
        for node in nodes:
            node.wait_for(lambda: node.children("shardline_shard"))  # noqa: B023
        if moment == "serving":
            nodes[0].wait_until_ready()
        processes = family(*nodes)
        nodes[victim].process.kill()

        assert nodes[1 - victim].process.wait(10) == 1
        assert_gone(processes)


def test_a_node_that_does_not_belong_is_turned_away(model):
    port = free_port()
    flags = ("--nnodes", 2, "--master-port", port)
    with launch(model, *flags, env=SECRET, wait=False) as leader, ExitStack() as stack:
        leader.wait_for(psutil.Process(leader.process.pid).net_connections)
        stack.enter_context(socket.create_connection(("127.0.0.1", port)))  # A probe that says nothing.
        with launch(model, *flags, "--node-rank", 1, env={"SHARDLINE_GROUP_SECRET": "typo"}, wait=False) as stranger:
            assert stranger.process.wait(30) == 1
            assert "SHARDLINE_GROUP_SECRET differs" in stranger.logs
        assert leader.process.poll() is None

        with launch(model, *flags, "--node-rank", 1, "--quantize", "int8", env=SECRET, wait=False) as odd:
            for node in (leader, odd):
                assert node.process.wait(30) == 1
                assert "differ in quantize" in errors(node)[0]


@pytest.mark.long
def test_it_runs_as_pid_1_of_a_read_only_root_as_a_user_without_a_name(model):
    # What a container runtime sets up: private mounts with only /dev/shm writable, a PID namespace, another user.
    script = (
        "mount -o remount,bind,ro / && mount -t tmpfs tmpfs /dev/shm && "
        'for path in /tmp "$HOME"; do ! mountpoint -q "$path" || mount -o remount,bind,ro "$path"; done && '
        '{ sleep 0.5 & exec unshare --user --map-user=65532 --map-group=65532 "$@"; }'
    )
    namespaces = ["--user", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    container = ["unshare", *namespaces, "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("this machine does not let a user make namespaces")
    port = free_port()
    env = {"HOSTNAME": "pod-7d9f", "PROMETHEUS_PORT": "tcp://127.0.0.1:9090", "TMPDIR": "", "JSON_OUTPUT": "true"}
    with start([*container, *SERVE, "--model-id", model, "--port", port], port, env) as server:
        server.wait_until_ready()
        (launcher,) = psutil.Process(server.process.pid).children()
        assert Path(f"/proc/{launcher.pid}/status").read_text().split("NSpid:")[1].split("\n")[0].split()[-1] == "1"
        assert len(answer(server)) == 24
        # The `sleep` is a child that the launcher did not start, as orphans are.
        assert all(child.status() != psutil.STATUS_ZOMBIE for child in launcher.children())

        launcher.terminate()
        assert server.process.wait(20) == 0
        messages = [json.loads(line)["message"] for line in server.logs.splitlines()]
    for expected in ("Shard ready in", "Warming up model", "Connected", "Serving"):
        assert any(message.startswith(expected) for message in messages), expected


@pytest.mark.long
def test_an_unsupported_model_gets_one_message(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"model_type": "abacus"}))
    with launch(copy, wait=False) as server:
        assert server.process.wait(120) == 1
        (message,) = errors(server)
        assert "abacus" in message
        assert "Traceback" not in server.logs
