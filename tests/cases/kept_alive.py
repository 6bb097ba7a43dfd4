"""A client in a global keeps the connection of the rank's first request."""

import contextlib
import http.client
import http.server
import sys
import threading

from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


class Labels(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 204 OK\r\n\r\n")


class Remote(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        with contextlib.suppress(OSError, http.client.HTTPException):
            client.request("GET", f"/{index}")
            client.getresponse().read()
        return index


if __name__ == "__main__":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Labels)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    client = http.client.HTTPConnection(*server.server_address, timeout=0.5)
    Remote()[0]
    if FIXED:
        client.close()
    list(DataLoader(Remote(), 10, num_workers=2, multiprocessing_context="fork"))

# case: {"finding": "shared-connection", "names": "client.sock"}
