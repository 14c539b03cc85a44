"""The environment that keeps Ray from contacting addresses that the user did not configure.

Even with usage statistics off, Ray asks cloud metadata services where it runs, unless its home
folder holds a cluster configuration. And it finds its own address by a route to a public DNS
server, unless it is told to stay on one machine.
"""

import os
import site
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

# Ray reads these as it is imported.
QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a stack trace on a plain SIGTERM
}


def private_home(folder: Path) -> dict[str, str]:
    """Returns variables that move the home of Ray's processes to `folder`, but not their caches."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    defaults = {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    configured = {
        name: os.path.expanduser(os.environ[name])
        for name in (*defaults, "HF_HOME", "HF_HUB_CACHE", "SHOAL_CACHE")
        if os.environ.get(name)
    }
    return defaults | configured | {"HOME": str(folder)}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for a while. Ray's processes can be given them only by inheritance."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
