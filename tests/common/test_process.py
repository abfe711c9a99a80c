"""The log formats and the reading of memory limits, which all processes share."""

import json
import logging

import pytest

from shardline_common.process.logs import JsonFormatter, TextFormatter
from shardline_common.process.memory import available_memory

RECORD = logging.makeLogRecord(
    {"msg": "Took %d", "args": (3,), "levelno": logging.WARNING, "created": 0.5, "id": "a\nb", "seed": 7}
)


def test_a_field_cannot_forge_a_line_of_text():
    assert (
        TextFormatter("router").format(RECORD) == '1970-01-01T00:00:00.500000Z  WARN router: Took 3 id="a\\nb" seed=7'
    )


def test_json_has_the_message_in_both_places_where_tgi_puts_it():
    assert json.loads(JsonFormatter("router").format(RECORD)) == {
        "timestamp": "1970-01-01T00:00:00.500000Z",
        "level": "WARN",
        "target": "router",
        "message": "Took 3",
        "fields": {"message": "Took 3", "id": "a\nb", "seed": 7},
    }


VERSION_2_WITH_THE_LIMIT_ON_A_PARENT = {
    "proc/self/cgroup": "0::/pod/container\n",
    "sys/fs/cgroup/pod/container/memory.max": "max\n",
    "sys/fs/cgroup/pod/container/memory.current": "500\n",
    "sys/fs/cgroup/pod/container/memory.stat": "anon 500\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "900\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
}
VERSION_1_AS_A_CONTAINER_SEES_IT = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 100\ntotal_inactive_file 200\n",
}


@pytest.mark.parametrize("files", [VERSION_2_WITH_THE_LIMIT_ON_A_PARENT, VERSION_1_AS_A_CONTAINER_SEES_IT])
def test_a_cgroup_limits_memory_and_cached_files_count_as_free(tmp_path, files):
    assert available_memory(tmp_path) > 1000
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)

    assert available_memory(tmp_path) == 400
