"""Run a command on the first of several test hosts, from which `mpirun` reaches the others.

    python tests/hosts/network.py 3 -- mpirun -n 3 hostname

The hosts are network namespaces of this machine, named host0, host1 and so on, on one bridge. They
need Linux, iproute2 and Open MPI, but no privileges, and they end with the command.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

INSIDE = "BURN_SHARD_TEST_HOSTS"
SUBNET = "10.77.0"
# What `mpirun` calls in the place of ssh. Each host has its own name, and does not see the files in
# rank 0's private folder.
AGENT = """#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts --mount sh -c \\
    "hostname $host && mount -t tmpfs none '$PRIVATE' && cd / && $*"
"""


def ip(*commands: str, host: str | None = None) -> None:
    batch = ["ip", *(["-netns", host] if host else []), "-batch", "-"]
    subprocess.run(batch, input="\n".join(commands), text=True, check=True)


def connect(hosts: list[str], rate: str | None, folder: Path) -> None:
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    ip("link add switch type bridge", "link set switch up")
    names = ["127.0.0.1 localhost"]
    for number, host in enumerate(hosts, 1):
        ip(f"netns add {host}", f"link add {host} type veth peer name eth0 netns {host}")
        ip(f"link set {host} master switch up")
        address = f"addr add {SUBNET}.{number}/24 dev eth0"
        ip(address, "link set eth0 up", "link set lo up", host=host)
        names.append(f"{SUBNET}.{number} {host}")
        if rate:
            shape = f"qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 50ms"
            subprocess.run(["tc", "-netns", host, *shape.split()], check=True)
    (folder / "names").write_text("\n".join(names) + "\n")
    subprocess.run(["mount", "--bind", folder / "names", "/etc/hosts"], check=True)
    # So that a host can cut another off, by that one's port on the bridge.
    ip(f"netns attach switch {os.getpid()}")


def environment(hosts: list[str], folder: Path) -> dict[str, str]:
    (folder / "private").mkdir()
    (folder / "agent").write_text(AGENT)
    (folder / "agent").chmod(0o755)
    (folder / "hostfile").write_text("".join(f"{host} slots=1\n" for host in hosts))
    options = {
        "plm_rsh_agent": folder / "agent",
        "plm_rsh_no_tree_spawn": 1,
        "orte_default_hostfile": folder / "hostfile",
        # Two networks on one machine have the same names of hosts and ids of processes.
        "orte_tmpdir_base": folder,
        "pml": "ob1",
        "btl": "tcp,self",
        "hwloc_base_binding_policy": "none",
    }
    variables = {f"OMPI_MCA_{name}": str(value) for name, value in options.items()}
    # The user is root in the namespace alone.
    variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return os.environ | variables | {"PRIVATE": str(folder / "private")}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rate", help="the most that each host sends, such as 1gbit")
    parser.add_argument("hosts", type=int)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    if INSIDE not in os.environ:
        isolation = "--map-root-user --net --mount --uts --pid --mount-proc --kill-child"
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        again = ["unshare", *isolation.split(), sys.executable, *sys.argv]
        return subprocess.call(again, env=os.environ | {INSIDE: "1", "PATH": path})

    hosts = [f"host{number}" for number in range(args.hosts)]
    with tempfile.TemporaryDirectory() as name:
        connect(hosts, args.rate, Path(name))
        subprocess.run(["hostname", hosts[0]], check=True)
        command = ["ip", "netns", "exec", hosts[0], *args.command]
        return subprocess.call(command, env=environment(hosts, Path(name)))


if __name__ == "__main__":
    sys.exit(main())
