"""The launchers of a group, as threads of one process that meet on loopback."""

from contextlib import ExitStack

import pytest

from shardline_common.settings import Options
from shardline_launcher.processes.events import Events, Failed, Received
from shardline_launcher.processes.nodes import Nodes
from shardline_proto.nodes_pb2 import Note, Terms
from tests.server import free_port


@pytest.fixture
def node():
    port = free_port()
    with ExitStack() as stack:

        def start(rank, secret="open sesame"):
            events = Events()
            nodes = Nodes(Options(nnodes=2, node_rank=rank, master_port=port), secret, events)
            stack.callback(nodes.close)
            nodes.connect()
            return nodes, lambda: events.get(timeout=20)

        yield start


@pytest.mark.parametrize("leaver", [0, 1])
def test_notes_wait_for_a_late_peer_and_the_last_arrives_before_the_loss(node, leaver):
    terms = Note(terms=Terms(values={"dtype": "auto"}))
    worker, at_worker = node(1)
    worker.send(terms)
    leader, at_leader = node(0)

    assert at_leader() == Received(1, terms)
    leader.send(Note(rendezvous_port=7))
    assert at_worker() == Received(0, Note(rendezvous_port=7))
    assert leader.interface() == worker.interface() == "lo"

    sender, at_other = (worker, at_leader) if leaver else (leader, at_worker)
    sender.send(Note(error="No memory."))
    sender.close()
    assert [at_other(), at_other()] == [Failed("No memory."), Failed(f"Lost the connection to node {leaver}.")]


def test_a_node_that_does_not_belong_learns_why_and_the_group_goes_on(node):
    leader, at_leader = node(0)
    member, at_member = node(1)
    member.send(Note(drain=True))
    assert at_leader() == Received(1, Note(drain=True))

    assert "SHARDLINE_GROUP_SECRET differs" in node(1, "typo")[1]().message
    assert "leaves no --node-rank 2" in node(2)[1]().message
    assert "another node has joined" in node(1)[1]().message
    leader.send(Note(stopped=True))
    assert at_member() == Received(0, Note(stopped=True))
