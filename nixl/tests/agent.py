"""NIXL's own Python agent, doing as it is told by one command a line.

Each command is answered with a line `NUMBER> RESULT`, where commands count from 1.
"""

import sys
import time
from collections.abc import Callable
from unittest.mock import Mock

import numpy as np

# NIXL 1.3 imports torch, only to tell tensors from lists.
sys.modules["torch"] = Mock(Tensor=Mock)

from nixl_cu12._api import nixl_agent, nixl_agent_config  # noqa: E402

LOOPBACK = "127.0.0.1"
PEER = "rust"


def wait(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.002)


class Puppet:
    def __init__(self, listen_port: int) -> None:
        config = nixl_agent_config(enable_listen_thread=listen_port != 0, listen_port=listen_port)
        self.agent = nixl_agent("python", config)
        self.memory = np.zeros(0, dtype=np.uint8)
        self.pools: list[object] = []
        self.inbox: list[bytes] = []

    def allocate(self, size: str) -> int:
        """Registers new memory, in which byte `i` is `i % 251`."""
        self.memory = (np.arange(int(size)) % 251).astype(np.uint8)
        self.pools.append(self.memory)
        self.agent.register_memory([(self.memory.ctypes.data, int(size), 0, "")], "DRAM")
        return self.memory.ctypes.data

    def contents(self) -> str:
        return self.memory.tobytes().hex()

    def metadata(self) -> str:
        return self.agent.get_agent_metadata().hex()

    def load(self, metadata: str) -> None:
        self.agent.add_remote_agent(bytes.fromhex(metadata))

    def publish(self, port: str = "") -> None:
        self.agent.send_local_metadata(*server(port))

    def fetch(self, port: str = "") -> None:
        self.agent.fetch_remote_metadata(PEER, *server(port))
        wait(lambda: self.agent.check_remote_metadata(PEER))

    def withdraw(self, port: str = "") -> None:
        self.agent.invalidate_local_metadata(*server(port))

    def knows(self, expected: str) -> None:
        wait(lambda: str(self.agent.check_remote_metadata(PEER)) == expected)

    def transfer(self, operation: str, address: str) -> None:
        """Reads or writes all of its memory, with the operation's name as the notification."""
        size = self.memory.size
        local = self.agent.get_xfer_descs([(self.memory.ctypes.data, size, 0)], "DRAM")
        remote = self.agent.get_xfer_descs([(int(address), size, 0)], "DRAM")
        handle = self.agent.initialize_xfer(operation, local, remote, PEER, operation.encode())
        self.agent.transfer(handle)
        wait(lambda: self.agent.check_xfer_state(handle) == "DONE")
        handle.release()

    def notify(self, message: str) -> None:
        self.agent.send_notif(PEER, bytes.fromhex(message))

    def count(self, count: str) -> int:
        """How many notifications have ever come, once that is at least `count`."""

        def enough() -> bool:
            for messages in self.agent.get_new_notifs().values():
                self.inbox += messages
            return len(self.inbox) >= int(count)

        wait(enough)
        return len(self.inbox)

    def notifications(self, count: str) -> str:
        self.count(count)
        return ",".join(message.hex() for message in self.inbox)


def server(port: str) -> tuple[str, int]:
    """A listener on this port, or etcd if there is none."""
    return (LOOPBACK, int(port)) if port else ("", 0)


def main() -> None:
    puppet = Puppet(int(sys.argv[1]))
    for number, line in enumerate(sys.stdin, 1):
        command, *arguments = line.split()
        print(f"{number}> {getattr(puppet, command)(*arguments)}")


if __name__ == "__main__":
    main()
