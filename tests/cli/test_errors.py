"""What cannot be served is refused in one line that names the cause."""

import json
import socket

import pytest

from shoal.services.recipes.profile import Profile, save_profile
from support.processes import shoal, unforked_shoal

FREE_PORTS = "--grpc-port=0", "--http-port=0"
PROGRESS = ("Loading ", "Starting ")


def assert_refused(done, cause):
    lines = [line for line in done.stderr.splitlines() if not line.startswith(PROGRESS)]
    assert (done.returncode in (1, 2), done.stdout, len(lines)) == (True, "", 1), done.stderr
    assert lines[0].startswith("shoal: ")
    assert cause in lines[0]


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture
def closed_port():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        yield unlistening.getsockname()[1]


@pytest.mark.parametrize("name", ["nobody/no-such-model", "./no/such/folder"])
def test_an_unknown_model(name):
    done = unforked_shoal("serve", name, *FREE_PORTS, variables={"HF_HUB_OFFLINE": "1"})
    assert_refused(done, f"unknown model {name!r}")


def test_an_unsupported_architecture(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"]}))
    assert_refused(
        shoal("serve", tmp_path, *FREE_PORTS), "unsupported architecture GPT2LMHeadModel"
    )


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
def test_a_port_in_use(tiny, taken_port, flag):
    done = shoal("serve", tiny.name, *FREE_PORTS, flag, taken_port)
    assert_refused(done, f"port in use: 127.0.0.1:{taken_port}; choose another with {flag}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--recipes=exact", "--cache-gib=100000"], "too little memory"),
        (["--recipes=exact", "--cache-gib=0.0005"], "less than the context of 2048"),
        (["--port=80"], "did you mean --http-port?"),
        (["--recipe=quick"], "unknown recipe 'quick'; choose from exact, balanced, fast"),
        (["--max-context=5000"], "max_context: 5000 is more than the model's 2048"),
        (["--prefill=many"], "prefill: input should be a valid integer"),
        (["--dtype=int4"], "invalid choice: 'int4'"),
        (["--ray=auto"], "not of the form HOST:PORT"),
        (["--config=absent.yaml"], "cannot read absent.yaml"),
        (["--cache-gb=8"], "--cache-gb=8; did you mean --cache-gib?"),
        (["--host=0.0.0.0"], "or give --allow-no-keys"),
        (["--tls-cert", __file__, "--tls-key", __file__], "not a certificate and its unencrypted"),
    ],
)
def test_settings_that_cannot_work(tiny, flags, cause):
    assert_refused(shoal("serve", tiny.name, *FREE_PORTS, *flags), cause)


def test_a_profile_for_other_weights(tiny, checkpoint, tmp_path):
    save_profile(Profile({}), tmp_path, checkpoint)
    assert_refused(shoal("serve", tiny.name, *FREE_PORTS, "--profile", tmp_path), "other weights")


def test_nothing_listening(tiny, closed_port):
    assert_refused(shoal("generate", "hi", "--grpc-port", closed_port), "is not answering")
    assert_refused(shoal("status", "--http-port", closed_port), "is not answering")
    ray = f"--ray=127.0.0.1:{closed_port}"
    assert_refused(shoal("serve", tiny.name, *FREE_PORTS, ray), "ray: nothing answers")


def test_an_empty_prompt(closed_port):
    assert_refused(shoal("generate", "--grpc-port", closed_port, input="\n"), "prompt: it is empty")
