"""Reading topologies, from descriptions laid out as /sys and /proc, and sharing out their cores."""

import json

import pytest
from paths import DATA

from intel_ext.cli.placement import LaunchError, Request, place
from intel_ext.topology import format_ids, parse_ids, read_topology

MACHINES = json.loads((DATA / "topologies.json").read_text())


@pytest.fixture
def machine(tmp_path):
    def read(name, allowed=None, files=None):
        described, files = MACHINES[name], dict(files or {})
        cores, everything = described["cores"], []
        for socket, cpus in enumerate(described["sockets"]):
            for cpu in parse_ids(cpus):
                siblings = {
                    "after all cores": f"{cpu % cores},{cpu % cores + cores}",
                    "adjacent": f"{cpu & ~1}-{cpu | 1}",
                    None: cpu,
                }[described["second_threads"]]
                folder = f"sys/devices/system/cpu/cpu{cpu}/topology"
                files[f"{folder}/thread_siblings_list"] = siblings
                files[f"{folder}/physical_package_id"] = socket
                everything.append(cpu)
        for node, cpus in enumerate(described["nodes"]):
            files[f"sys/devices/system/node/node{node}/cpulist"] = cpus
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{text}\n")
        return read_topology(tmp_path, parse_ids(allowed) if allowed else everything)

    return read


def masks(topology, **request):
    return [format_ids(own.cpus) for own in place(topology, Request(**request))]


@pytest.mark.parametrize(
    ("name", "asked", "expected"),
    [
        ("two sockets", {}, ["0-55"]),
        ("two sockets", {"logical_cores": True}, ["0-111"]),
        ("two sockets", {"throughput_mode": True}, ["0-27", "28-55"]),
        ("two sockets", {"latency_mode": True}, [f"{n}-{n + 3}" for n in range(0, 56, 4)]),
        ("two sockets", {"instances": 4}, ["0-13", "14-27", "28-41", "42-55"]),
        ("two sockets", {"instances": 2, "cores_each": 20}, ["0-19", "28-47"]),
        ("two sockets", {"cores_each": 16}, ["0-15", "16-31", "32-47"]),
        ("two sockets", {"cores_each": 16, "within_nodes": True}, ["0-15", "28-43"]),
        ("two sockets", {"instances": 3, "within_nodes": True}, ["0-13", "14-27", "28-41"]),
        ("two sockets", {"nodes": [1], "logical_cores": True}, ["28-55,84-111"]),
        ("two sockets", {"cores": [0, 1, 56, 57], "instances": 2}, ["0,56", "1,57"]),
        ("four nodes", {"latency_mode": True, "nodes": [0, 1]}, ["0,2,4,6", "12,14,16,18"]),
        ("four nodes", {"throughput_mode": True, "logical_cores": True, "nodes": [3]}, ["36-47"]),
        ("interleaved", {"instances": 2}, ["0,2,4,6", "1,3,5,7"]),
    ],
)
def test_instances_get_cores_that_belong_together(machine, name, asked, expected):
    assert masks(machine(name), **asked) == expected


def test_an_affinity_mask_is_obeyed(machine):
    topology = machine("two sockets", allowed="2-3,58-61,84")
    assert masks(topology, throughput_mode=True) == ["2-3,60-61", "84"]


def test_a_machine_that_hides_its_topology_has_one_node_of_plain_cores(tmp_path):
    assert masks(read_topology(tmp_path, range(3)), latency_mode=True) == ["0-2"]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pods/mine",
            "sys/fs/cgroup/pods/mine/cpu.max": "max 100000",
            "sys/fs/cgroup/pods/cpu.max": "850000 100000",
            "sys/fs/cgroup/cpu.max": "2000000 100000",
        },
        {
            "proc/self/cgroup": "5:cpuset:/docker/a1\n4:cpu,cpuacct:/docker/a1",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 425000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 50000,
        },
        *(
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/a1",
                f"sys/fs/cgroup/{mount}/docker/a1/cpu.cfs_quota_us": 425000,
                f"sys/fs/cgroup/{mount}/docker/a1/cpu.cfs_period_us": 50000,
            }
            for mount in ("cpu", "cpuacct,cpu")
        ),
    ],
    ids=["v2", "v1", "v1 as cpu", "v1 in the other order"],
)
def test_a_quota_limits_threads_and_instances(machine, files):
    topology = machine("two sockets", files=files)
    assert [(len(own.cpus), own.threads) for own in place(topology, Request())] == [(56, 8)]
    assert [own.threads for own in place(topology, Request(throughput_mode=True))] == [4, 4]
    assert masks(topology, latency_mode=True) == ["0-3", "4-7"]
    for asked in ({"instances": 9}, {"instances": 3, "cores_each": 3}, {"cores_each": 9}):
        with pytest.raises(LaunchError, match=r"needs 9 cores, but the cgroup's CPU quota is 8\.5"):
            masks(topology, **asked)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"instances": 25}, r"25 instance\(s\) of 1 core\(s\) do not fit.* 24 core"),
        ({"instances": 5, "cores_each": 5}, "do not fit"),
        ({"cores_each": 7, "within_nodes": True}, "do not fit within NUMA nodes"),
        ({"nodes": [4]}, "names node 4, but this process may use only node 0-3"),
        ({"cores": [47, 48]}, "names CPU 48, but this process may use only CPU 0-47"),
        ({"latency_mode": True, "throughput_mode": True}, "give one of them"),
        ({"latency_mode": True, "instances": 2}, "give one of them"),
    ],
)
def test_an_impossible_request_names_the_cause(machine, asked, message):
    with pytest.raises(LaunchError, match=message):
        masks(machine("four nodes"), **asked)
