"""Downloads, from a mirror on loopback that serves only a model's description and its files."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.infra.errors import UnknownModelError

NAME, COMMIT, OLD = "someone/tiny", "a" * 40, "c" * 40


@pytest.fixture
def files(tiny, tmp_path, monkeypatch):
    """Those on the mirror. One that is None is listed, but cannot be had."""
    held = {path.name: path.read_bytes() for path in tiny.folder.iterdir()}

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = held.get(self.path.rpartition("/")[2]) if "/resolve/" in self.path else None
            if self.path.partition("?")[0].startswith(f"/api/models/{NAME}"):
                listed = [{"rfilename": name} for name in held]
                body = json.dumps({"id": NAME, "sha": "b" * 40, "siblings": listed}).encode()
            if "/resolve/old/" in self.path or f"/resolve/{OLD}/" in self.path:
                body = body and body.replace(b'"rms_norm_eps": 1e-06', b'"rms_norm_eps": 1e-05')
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header(
                "X-Repo-Commit", OLD if "/old/" in self.path or OLD in self.path else COMMIT
            )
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


def test_a_pinned_revision_is_fetched_and_cached_apart_from_the_latest(files):
    latest, pinned = open_checkpoint(NAME), open_checkpoint(f"{NAME}@old")
    assert (latest.spec.norm_eps, pinned.spec.norm_eps) == (1e-6, 1e-5)
    files.clear()
    assert open_checkpoint(pinned.source) == pinned
