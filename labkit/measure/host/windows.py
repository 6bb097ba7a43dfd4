"""Windows."""

import psutil

from labkit.measure.host.base import System


class Windows(System):
    name = "Windows"
    own_session = {"creationflags": 0x200}  # CREATE_NEW_PROCESS_GROUP
    posix = shares_cuda_tensors = False

    def __init__(self) -> None:
        self.job_variables = {"USE_LIBUV": "0"}
        for name, addresses in psutil.net_if_addrs().items():  # The loopback's name is not fixed.
            if name.isascii() and any(entry.address == "127.0.0.1" for entry in addresses):
                self.job_variables["GLOO_SOCKET_IFNAME"] = name

    def start_methods(self) -> list[str]:
        return ["spawn"]

    def is_root(self) -> bool:
        return False

    def in_foreground(self) -> bool:
        return True

    def reap_children(self, wait_s: float = 0) -> dict[int, int]:
        return {}  # Windows has no zombies.

    def end_by_signal(self, number: int) -> None:
        """Do nothing, since no exit code stands for a signal here."""
