"""A pytest plugin that chooses the quick subset, and shares the tests out among processes."""

import os

import pytest

_MOST_PROCESSES = 8
_REAL_MODEL = "the real model"
# These start first, longest first, so that no process is left with one of them at the end.
_SLOWEST = [
    _REAL_MODEL,
    "helm/test_running.py",
    "cluster/test_recovery.py",
    "cluster/test_serve.py",
    "kernels/triton/test_triton_compiles.py",
    "kernels/triton/test_triton.py",
    "cluster/test_scaling.py",
    "cluster/test_observing.py",
]
# The quick subset has the logic that needs no model, and one service of a tiny model.
_QUICK = (
    "client/",
    "config/",
    "gateway/openai_api/",
    "gateway/tools/",
    "kv_cache/test_",
    "scheduler/core/",
    "workers/decode/test_core",
    "workers/prefill/test_core",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run about a minute's worth of tests")


def pytest_xdist_auto_num_workers(config):
    """Tests often wait, so there is one more process than cores. Named files need none."""
    if config.args_source == pytest.Config.ArgsSource.ARGS:
        return 0
    return min(os.cpu_count() + (not config.getoption("quick")), _MOST_PROCESSES)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keeps the tests that share a costly fixture in one process."""
    if config.getoption("quick"):
        is_quick = {item: _file_of(item).startswith(_QUICK) for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not is_quick[item]])
        items[:] = filter(is_quick.get, items)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    if "PYTEST_XDIST_WORKER" in os.environ:
        places = {group: place for place, group in enumerate(_SLOWEST)}
        items.sort(key=lambda item: places.get(_group_of(item), len(places)))


def _file_of(item):
    return item.nodeid.partition("::")[0].removeprefix("tests/")


def _group_of(item):
    return _REAL_MODEL if "fitted" in item.fixturenames else _file_of(item)
