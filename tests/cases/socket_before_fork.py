"""Forked workers share one connection to a label server, and take each other's answers."""

import socket
import socketserver
import sys
import tempfile
import threading
import time

from torch.utils.data import DataLoader, Dataset, get_worker_info


class Answer(socketserver.BaseRequestHandler):
    def handle(self):
        while question := self.request.recv(8, socket.MSG_WAITALL):
            self.request.sendall(question)


class Labels(Dataset):
    def __init__(self, address):
        self.address = address
        self.connect()

    def connect(self):
        self.link = socket.socket(socket.AF_UNIX)
        self.link.connect(self.address)

    def __len__(self):
        return 2_000

    def __getitem__(self, index):
        self.link.sendall(b"%08d" % index)
        time.sleep(0.0005 * (index % 3))
        return index, int(self.link.recv(8, socket.MSG_WAITALL))


def reconnect(_):
    get_worker_info().dataset.connect()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = socketserver.ThreadingUnixStreamServer(f"{folder}/labels", Answer)
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        loader = DataLoader(
            Labels(server.server_address),
            20,
            num_workers=2,
            multiprocessing_context="fork",
            worker_init_fn=reconnect if "--fixed" in sys.argv else None,
        )
        wrong = sum(int((asked != got).sum()) for asked, got in loader)
    print(f"symptom: {wrong} of 2000 samples got another sample's label")

# case: {"finding": "shared-connection", "names": "link"}
