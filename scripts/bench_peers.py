"""Starts the peers that `install-peers` set up in DIR, and runs `shoal bench` against them.

Run it with Shoal's own Python. Flags that it does not know go to `shoal bench`. Every server gets
all the cores that this process may use, and listens on loopback. Their logs are kept in DIR/logs.
The settings are the best of short trials on two cores; see docs/benchmarks.md.
"""

import ctypes.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from shoal.admin import direct_opener
from shoal.cli import bench
from shoal.cli.main import main as shoal
from shoal.loadtest.bench.speed.sizes import CONTESTS, DECODE_TOKENS, SpeedSizes

HOST = "127.0.0.1"
# The parts that each takes turns in. In the others it is far from the best, and would cost minutes.
PEERS = {
    "vllm": "lengths,decode,goodput",
    "vllm-nixl": "goodput",
    "llama.cpp": "lengths,decode",
    "llama.cpp-no-fa": "decode",
}
_START_TIMEOUT_S = 1800  # vLLM may compile the model


@dataclass(frozen=True)
class Setup:
    """Holds what every peer is started with."""

    folder: Path
    model: str
    cores: list[int]
    sizes: SpeedSizes
    compiles: bool


@dataclass(frozen=True)
class Server:
    """Represents one process of a peer, with its command and environment."""

    name: str
    port: int
    command: list[str]
    variables: dict[str, str]

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


def vllm(setup: Setup, name: str, cores: list[int], nixl_role: str | None = None) -> Server:
    """Returns a vLLM server bound to these cores, alone or as one side of a NIXL pair."""
    port, home = _free_port(), setup.folder / "vllm"
    # vLLM's guide asks for both: Intel's OpenMP, and TCMalloc.
    preloaded = ctypes.util.find_library("tcmalloc_minimal"), str(home / "lib/libiomp5.so")
    if None in preloaded:
        raise SystemExit("vLLM needs TCMalloc to do its best; install libtcmalloc-minimal4")
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "LD_PRELOAD": ":".join(map(str, preloaded)),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),  # "auto" would hold a core back
        "VLLM_CPU_KVCACHE_SPACE": os.environ.get("VLLM_CPU_KVCACHE_SPACE", "1"),  # GiB
        "VLLM_CACHE_ROOT": str(setup.folder / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(setup.folder / "cache/inductor"),
    }
    command = [
        *(str(home / "bin/python"), "-P", "-m", "vllm.entrypoints.openai.api_server"),
        *(f"--model={setup.model}", f"--host={HOST}", f"--port={port}", "--dtype=bfloat16"),
        *("--disable-log-stats", "--disable-uvicorn-access-log"),
        "--enable-prompt-tokens-details",  # so that a hit in its cache would be noticed
    ]
    if not setup.compiles:  # compiling was no faster, and took minutes at every start
        command.append("--enforce-eager")
    if nixl_role is not None:
        variables |= {
            "UCX_NET_DEVICES": "lo",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(_free_port()),
        }
        transfer = {
            "kv_connector": "NixlConnector",
            "kv_role": nixl_role,
            "kv_buffer_device": "cpu",
            "kv_connector_extra_config": {"num_threads": 0},  # the cores have none to spare
        }
        command.append(f"--kv-transfer-config={json.dumps(transfer)}")
    return Server(name, port, command, variables)


def vllm_nixl(setup: Setup, name: str) -> list[Server]:
    """Returns vLLM's prefill and decode servers, and last the proxy that is to be called."""
    half = (len(setup.cores) + 1) // 2
    prefill = vllm(setup, f"{name}-prefill", setup.cores[:half], "kv_producer")
    decode = vllm(setup, f"{name}-decode", setup.cores[half:] or setup.cores, "kv_consumer")
    port, script = _free_port(), Path(__file__).with_name("nixl_proxy.py")
    command = [sys.executable, "-P", str(script), str(port), prefill.url, decode.url]
    return [prefill, decode, Server(f"{name}-proxy", port, command, {})]


def llama_cpp(setup: Setup, name: str, parts: set[str], flash_attention: bool) -> Server:
    """Returns a llama.cpp server with room for the requests of these parts."""
    port, weights = _free_port(), setup.folder / "gguf" / f"{Path(setup.model).name}-bf16.gguf"
    if not weights.exists():
        raise SystemExit(f"there is no {weights}; run install-peers {setup.folder} {setup.model}")
    slots, context = _room_for(setup.sizes, parts)
    options = {
        "model": weights,  # bfloat16 prefills sooner than float16, and decodes as fast
        "host": HOST,
        "port": port,
        "threads": len(setup.cores),
        # It prefills sooner with flash attention, and decodes a long context faster without.
        "flash-attn": "on" if flash_attention else "off",
        "parallel": slots,
        "ctx-size": slots * (context + 1),
        "cache-ram": 0,  # or each new prompt would first wait for an old one to be copied away
    }
    command = [
        str(setup.folder / "llama/build/bin/llama-server"),
        *(word for flag, value in options.items() for word in (f"--{flag}", str(value))),
        "--no-kv-unified",  # so that a stream attends over its own slot alone
        *("--offline", "--no-ui"),
    ]
    return Server(name, port, command, {})


def _room_for(sizes: SpeedSizes, parts: set[str]) -> tuple[int, int]:
    """Returns the slots, and the tokens in each. llama.cpp allocates them all at its start."""
    traffic = sizes.traffic
    needs = {
        "lengths": [(1, length) for length in sizes.lengths],
        "decode": [(batch.streams, batch.context + DECODE_TOKENS) for batch in sizes.batches],
        "goodput": [(traffic.requests, traffic.prompt_tokens + traffic.output_tokens)],
    }
    slots, contexts = zip(*(need for part in parts for need in needs[part]), strict=True)
    return max(slots), max(contexts)


def servers_of(setup: Setup, peer: str, parts: set[str]) -> list[Server]:
    if peer == "vllm":
        return [vllm(setup, peer, setup.cores)]
    if peer == "vllm-nixl":
        return vllm_nixl(setup, peer)
    return [llama_cpp(setup, peer, parts, flash_attention=peer == "llama.cpp")]


@contextmanager
def running(setup: Setup, server: Server) -> Iterator[psutil.Process]:
    """Starts a server, and kills it and its children afterwards."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with _log_of(setup, server).open("w") as log:
        process = psutil.Popen(
            server.command,
            env=variables | server.variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def await_ready(setup: Setup, server: Server, process: psutil.Process) -> None:
    """Waits until a server lists its models, or exits if it ends first."""
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline_s:
        with suppress(OSError), direct_opener().open(f"{server.url}/v1/models", timeout=10):
            return
        time.sleep(0.5)
    raise SystemExit(f"{server.name} did not start; see {_log_of(setup, server)}")


def _log_of(setup: Setup, server: Server) -> Path:
    return setup.folder / "logs" / f"{server.name}.log"


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _peer(text: str) -> tuple[str, str]:
    name, _, parts = text.partition("=")
    if name not in PEERS:
        raise ArgumentTypeError(f"{name!r} is not one of {', '.join(PEERS)}")
    if parts and not set(parts.split(",")) <= set(CONTESTS):
        raise ArgumentTypeError(f"{parts!r} is not a list of {', '.join(CONTESTS)}")
    return name, parts or PEERS[name]


def main() -> int:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "--peer",
        type=_peer,
        action="append",
        metavar="NAME[=PART,PART]",
        help=f"of {', '.join(PEERS)}; may be repeated (default: all that the parts need)",
    )
    parser.add_argument("--only", action="append", metavar="PART", help="as for shoal bench")
    parser.add_argument("--compile", action="store_true", help="have vLLM use torch.compile")
    arguments, passed_on = parser.parse_known_args()
    parts, folder = arguments.only or bench.DEFAULT_WITH_PEERS, arguments.folder.resolve()
    if not (folder / "gguf").is_dir():
        raise SystemExit(f"no peers are installed in {folder}; run install-peers {folder}")
    (folder / "logs").mkdir(exist_ok=True)
    cores = sorted(os.sched_getaffinity(0))
    sizing = ArgumentParser(allow_abbrev=False)
    bench.add_sizes(sizing)
    sizes = bench.sizes_from(sizing.parse_known_args(passed_on)[0])
    setup = Setup(folder, arguments.model, cores, sizes, arguments.compile)
    scopes = dict(arguments.peer or PEERS)
    peers = {
        name: servers_of(setup, name, used)
        for name, scope in scopes.items()
        if (used := set(scope.split(",")) & set(parts))
    }
    flags = [f"--only={part}" for part in parts]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        processes = {
            server.name: stack.enter_context(running(setup, server))
            for servers in peers.values()
            for server in servers
        }
        for name, servers in peers.items():
            print(f"Starting {name}", file=sys.stderr)
            for server in servers:
                await_ready(setup, server, processes[server.name])
            pids = ",".join(str(processes[server.name].pid) for server in servers)
            flags += [f"--against={name}={servers[-1].url}", f"--pause={name}={pids}"]
            flags += [f"--only-in={name}={scopes[name]}"]
        return shoal(["bench", setup.model, *flags, *passed_on])
    return 130


if __name__ == "__main__":
    sys.exit(main())
