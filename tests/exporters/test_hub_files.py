"""Downloads, from a hub that the test serves itself."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.command_line import onnx_amp

pytestmark = pytest.mark.slow


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def empty_hub():
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def export_from(port, folder, source="hf:owner/net"):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(folder), "NO_PROXY": "127.0.0.1"}
    return onnx_amp("export", source, "-o", folder / "m.onnx", env=env | {"HF_HUB_OFFLINE": "0"})


def test_unknown_repository_is_bad_input(empty_hub, tmp_path):
    run = export_from(empty_hub, tmp_path)
    assert (run.returncode, run.stdout) == (2, "")
    assert "no model 'owner/net'" in run.stderr


def test_malformed_name_is_bad_input(empty_hub, tmp_path):
    run = export_from(empty_hub, tmp_path, "hf:a/b/c")
    assert run.returncode == 2
    assert "'owner/name'" in run.stderr


def test_unreachable_hub_is_not_blamed_on_the_name(tmp_path):
    with socket.socket() as closed:  # bound and not listening, so it refuses connections
        closed.bind(("127.0.0.1", 0))
        run = export_from(closed.getsockname()[1], tmp_path)
    assert run.returncode == 3
    assert "Cannot fetch 'owner/net'" in run.stderr
