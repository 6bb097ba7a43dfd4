"""Windows."""

from labkit.host.base import System


class Windows(System):
    name = "Windows"
    job_variables = {"USE_LIBUV": "0"}
    own_session = {"creationflags": 0x200}  # CREATE_NEW_PROCESS_GROUP
    posix = shares_cuda_tensors = False

    def start_methods(self) -> list[str]:
        return ["spawn"]

    def is_root(self) -> bool:
        return False

    def in_foreground(self) -> bool:
        return True

    def reap_children(self) -> dict[int, int]:
        return {}  # Windows has no zombies.

    def end_by_signal(self, number: int) -> None:
        """No exit code stands for a signal here."""
