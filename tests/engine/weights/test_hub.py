"""Downloads, from a mirror on loopback that serves only a model's description and its files."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.infra.errors import UnknownModelError

NAME, COMMIT = "someone/tiny", "a" * 40


@pytest.fixture
def files(tiny, tmp_path, monkeypatch):
    """Those on the mirror. One that is None is listed, but cannot be had."""
    held = {path.name: path.read_bytes() for path in tiny.folder.iterdir()}

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = held.get(self.path.rpartition("/")[2]) if "/resolve/" in self.path else None
            if self.path.partition("?")[0] == f"/api/models/{NAME}":
                listed = [{"rfilename": name} for name in held]
                body = json.dumps({"id": NAME, "sha": "b" * 40, "siblings": listed}).encode()
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield held
        server.shutdown()


def test_a_download_is_taken_up_again_and_then_needs_no_network(files, tiny):
    files |= {"chat_template.jinja": None, "trainer_state.json": None, "pytorch_model.bin": None}
    with pytest.raises(UnknownModelError, match="the Hugging Face hub did not supply it"):
        open_checkpoint(NAME)
    files["chat_template.jinja"] = b"{{ messages[0].content }}"
    fetched = open_checkpoint(NAME)
    assert fetched.fingerprint == tiny.fingerprint
    assert (fetched.folder / "chat_template.jinja").exists()
    files.clear()
    assert open_checkpoint(NAME) == fetched
