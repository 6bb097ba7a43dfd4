"""Two users of a real JupyterHub get the lessons, and run the first one at the same time."""

import contextlib
import json
import secrets
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import requests
import websocket
from helpers import full, wait_for
from room import FIRST_UID, USERS, Room, as_root, needs

PROGRAMS = ("jupyterhub", "configurable-http-proxy")
pytestmark = [full, as_root, needs(*PROGRAMS, install=f"pip install {' '.join(PROGRAMS)}")]
PASSWORD = secrets.token_hex()
# A lesson that falls back on its recording leaves `lab.measured` empty.
MEASURED = """
import json, os
runs = [run.meta for step in lab.measured.values() for run in step.runs]
print(json.dumps([os.getuid(), [(run["status"], run["began"], run["wall_s"]) for run in runs]]))
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


@pytest.fixture
def hub():
    public, private, proxy = (f"http://127.0.0.1:{port}" for port in free_ports(3))
    config = {
        "JupyterHub": {"bind_url": public, "hub_bind_url": private, "authenticator_class": "dummy"},
        "ConfigurableHTTPProxy": {"api_url": proxy},
        "DummyAuthenticator": {"password": PASSWORD, "allowed_users": USERS, "allow_all": False},
        "Spawner": {"env_keep": ["PATH", "PYTHONPATH", "TMPDIR", "LANG"], "http_timeout": 120},
    }
    with Room.made() as room:
        (room.folder / "hub.json").touch(0o600)
        (room.folder / "hub.json").write_text(json.dumps(config))
        with room.serving("jupyterhub -f hub.json & wait"):
            wait_for(lambda: answers(Learner(public), f"{public}/hub/health"))
            yield room, public


def answers(session, url):
    with contextlib.suppress(requests.ConnectionError):
        return session.get(url).status_code == 200


class Learner(requests.Session):
    """Does what a browser would, all through the hub's public address."""

    def __init__(self, hub, name=""):
        super().__init__()
        self.hub, self.name, self.server = hub, name, f"{hub}/user/{name}"
        self.trust_env = False

    def log_in(self):
        self.get(f"{self.hub}/hub/login")
        form = {"username": self.name, "password": PASSWORD, "_xsrf": self.cookies["_xsrf"]}
        self.post(f"{self.hub}/hub/login", form).raise_for_status()
        wait_for(lambda: self.get(f"{self.server}/lab").url == f"{self.server}/lab", 120)
        self.headers["X-XSRFToken"] = self.cookies.get("_xsrf", path=f"/user/{self.name}/")

    def api(self, method, path, /, **body):
        reply = self.request(method, f"{self.server}/api/{path}", json=body or None)
        reply.raise_for_status()
        return reply.content and reply.json()

    def connect(self, path):
        url = f"{self.server}/{path}"
        cookie = self.prepare_request(requests.Request("GET", url)).headers["Cookie"]
        link = websocket.create_connection(f"ws{url[4:]}", 300, cookie=cookie, http_no_proxy=["*"])
        return contextlib.closing(link)

    def type(self, line):
        name = self.api("POST", "terminals")["name"]
        with self.connect(f"terminals/websocket/{name}") as link:
            link.send(json.dumps(["stdin", f"{line}; exit\n"]))
            said = iter(lambda: json.loads(link.recv()), ["disconnect", 1])
            return "".join(text for kind, text in said if kind == "stdout")


def execute(link, code):
    """What a cell prints. It must not raise, or write to standard error."""
    header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "version": "5.3"}
    request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
    link.send(json.dumps({**request, "content": {"code": code, "silent": False}}))
    printed = ""
    while True:
        opcode, data = link.recv_data()
        if opcode == websocket.ABNF.OPCODE_BINARY:  # A widget's picture.
            continue
        message = json.loads(data)
        content = message["content"]
        assert message["msg_type"] != "error" and content.get("name") != "stderr", (code, content)
        if message["parent_header"].get("msg_id") == header["msg_id"]:
            printed += content.get("text", "")
            if content.get("execution_state") == "idle":
                return printed


def take_the_lesson(learner):
    learner.log_in()
    assert f"/{learner.name}/labkit-lessons" in learner.type("labkit lab --copy-only")
    path = "labkit-lessons/00_start_here.ipynb"
    notebook = learner.api("GET", f"contents/{path}")["content"]
    kernel = {"name": notebook["metadata"]["kernelspec"]["name"]}
    kernel = learner.api("POST", "sessions", path=path, type="notebook", kernel=kernel)["kernel"]
    with learner.connect(f"api/kernels/{kernel['id']}/channels") as link:
        for cell in notebook["cells"]:
            if cell["cell_type"] == "code":
                execute(link, cell["source"])
        return json.loads(execute(link, MEASURED))


def test_two_users_take_the_first_lesson_at_once(hub):
    room, url = hub
    learners, addresses = [Learner(url, name) for name in USERS], set()
    with ThreadPoolExecutor() as pool:
        lessons = [pool.submit(take_the_lesson, learner) for learner in learners]
        while wait(lessons, 1).not_done:
            addresses |= room.listening()
    uids, runs = zip(*(lesson.result() for lesson in lessons), strict=True)

    assert uids == (FIRST_UID, FIRST_UID + 1)
    assert [{status for status, *_ in own} for own in runs] == [{"ok"}, {"ok"}]
    assert any(a < b + b_s and b < a + a_s for _, a, a_s in runs[0] for _, b, b_s in runs[1])
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    assert len(addresses) >= 3 + 2 * 6  # The hub and its proxy; each user's server and kernel.

    for learner in learners:
        token = learner.cookies.get("_xsrf", path="/hub/")
        stop = f"{url}/hub/api/users/{learner.name}/server"
        learner.delete(stop, headers={"X-XSRFToken": token}).raise_for_status()
    wait_for(lambda: all(process.uids().real == 0 for process in room.processes()), 30)
    assert not room.leftovers()
