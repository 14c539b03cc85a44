"""Show a running service's pools, queues, cache and latencies, and what limits it."""

import json
import sys
import textwrap
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from shoal.cli import flags
from shoal.cli.table import table
from shoal.loadtest.units import seconds
from shoal.services.infra.errors import ShoalError
from shoal.services.scheduler.core.messages import ROLES

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_FEW_WORKERS = 12
_LACKED = {"prefill": "a prefill worker", "decode": "a place in a batch", "memory": "cache memory"}
_POOL_HEADER = "pool", "workers", "busy", "batch", "running", "waiting", "pinned", "cached MB"
_AUDIT_HEADER = "audited", "answers flipped", "at least", "budget", "sure tokens flipped"
_WORKER_HEADER = (
    "worker", "address", "pid", "device", "threads", "blocks pinned", "running", "waiting",
    "shallow", "deep", "cached MB",
)  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print what GET /status returns")
    parser.add_argument("--watch", action="store_true", help="keep showing it, until Ctrl-C")
    parser.add_argument(
        "--interval-s",
        type=flags.duration(flags.above_zero),
        default=2,
        metavar="S",
        help="default: 2",
    )
    flags.add_service(parser, ["http_port"])


def run(arguments: Namespace) -> None:
    from shoal import admin

    url = flags.http_url(arguments)

    def fetch() -> str:
        state = admin.status(url, flags.admin_key(), flags.tls_from(arguments))
        if arguments.json:
            return json.dumps(state, indent=None if arguments.watch else 2)
        return describe(state, compact=arguments.watch)

    text = fetch()
    if not arguments.watch:
        print(text)
        return
    before = "" if arguments.json else _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
    with suppress(KeyboardInterrupt):
        while True:
            stamp = "" if arguments.json else time.strftime("%X  ")
            print(before + stamp + text, flush=True)
            time.sleep(arguments.interval_s)
            try:
                text = fetch()
            except ShoalError as error:  # which is worth watching too
                text = json.dumps({"error": str(error)}) if arguments.json else str(error)


def describe(state: dict[str, Any], compact: bool = False) -> str:
    """Formats a status.

    A compact one lists the workers only if they are few, and never the links.
    """
    recipes = [f"{r} (default)" if r == state["default_recipe"] else r for r in state["recipes"]]
    scheduler, scaling = state["scheduler"], state["scaling"]
    problem = scheduler["index_problem"] and f" ({scheduler['index_problem']})"
    covered = f", calibrated to {state['covered_tokens']}" if state["covered_tokens"] else ""
    head = [
        f"{state['model']}, context {state['context']}{covered}; recipes: {', '.join(recipes)}",
        f"{_queue(scheduler)}; index {scheduler['index']}{problem}",
    ]
    if narrow := state["decode_model"]:
        head.append(f"Answers are written by the narrower {narrow}")
    head += [
        textwrap.fill(f"Warning: {audit['note']}", 100)
        for audit in state["audit"].values()
        if audit["note"]
    ]
    if scaling["reason"] or scaling["autoscale"]:
        who = "Autoscaling" if scaling["autoscale"] else "Scaling"
        head.append(f"{who}: {scaling['reason'] or 'no change yet'}")
    parts = ["\n".join(head), table(_POOL_HEADER, (_pool_row(state, role) for role in ROLES))]
    parts += [f"{_latencies(state['recent'])}\n{_traffic(state['recent'])}"]
    parts += [textwrap.fill(state["verdict"]["advice"], 100)]
    if audited := sorted(name for name, audit in state["audit"].items() if audit["answers"]):
        parts.append(table(_AUDIT_HEADER, (_audit_row(n, state["audit"][n]) for n in audited)))
    if not compact or len(state["workers"]) <= _FEW_WORKERS:
        parts.append(table(_WORKER_HEADER, map(_worker_row, state["workers"])))
    if state["links"] and not compact:
        header_of_links = "prefill", "decode", "transport", "MB/s", "handoff"
        parts.append(table(header_of_links, map(_link_row, state["links"])))
    return "\n\n".join(parts)


def _queue(scheduler: dict[str, Any]) -> str:
    counts = scheduler["waiting_for"]
    causes = [f"{counts[cause]} for {lacked}" for cause, lacked in _LACKED.items() if counts[cause]]
    return f"{scheduler['waiting_requests']} queued" + (f" ({', '.join(causes)})" if causes else "")


def _pool_row(state: dict[str, Any], role: str) -> list[object]:
    workers = [w for w in state["workers"] if w["role"] == role and w["responding"]]
    recent, leaving = state["recent"], sum(worker["draining"] for worker in workers)

    lacking = state["scheduler"]["waiting_for"]
    queued = lacking[role] + (lacking["memory"] if role == "decode" else 0)

    def total(field: str) -> float:
        return float(sum(worker[field] for worker in workers))

    return [
        role,
        f"{len(workers) - leaving} of {state['scaling'][role]}"
        + (f", {leaving} draining" if leaving else ""),
        f"{recent[f'{role}_busy'] or 0:.0%}",
        f"{recent['decode_batch']:.1f}" if role == "decode" else "",
        f"{total('running_requests'):.0f}",
        f"{queued + total('waiting_requests'):.0f}",
        f"{total('pinned_blocks') / max(total('total_blocks'), 1):.0%}",
        f"{total('cached_bytes') / 1e6:.0f} of {total('cache_bytes') / 1e6:.0f}",
    ]


def _latencies(recent: dict[str, Any]) -> str:
    parts = [f"Last {recent['window_s']} s: {recent['requests']} requests"]
    for title, name in (("first token", "ttft_s"), ("between tokens", "tbt_s")):
        if spread := recent[name]:
            parts.append(f"{title} {seconds(spread['p50'])} (p90 {seconds(spread['p90'])})")
    if recent["requests"]:
        parts.append(f"{recent['hit_rate']:.0%} cached")
    return "; ".join(parts)


def _traffic(recent: dict[str, Any]) -> str:
    errors = ", ".join(f"{count} {reason}" for reason, count in recent["errors"].items())
    parts = [
        f"{recent['output_tokens_per_s']:.1f} output tokens a second",
        f"errors: {errors or 'none'}",
    ]
    if recipes := recent["recipes"]:
        shares = (f"{name} {count / recent['requests']:.0%}" for name, count in recipes.items())
        parts.append(f"served by {', '.join(shares)}")
    if recent["draft_acceptance"] is not None:
        parts.append(f"{recent['draft_acceptance']:.0%} of drafts accepted")
    return "; ".join(parts)


def _audit_row(recipe: str, audit: dict[str, Any]) -> list[object]:
    return [
        recipe,
        f"{audit['flipped_answers']} of {audit['answers']}",
        f"{audit['lower_bound']:.1%}",
        f"{audit['budget']:.0%}" if "budget" in audit else "none",
        f"{audit['flipped_tokens']} of {audit['sure_tokens']}",
    ]


def _worker_row(worker: dict[str, Any]) -> list[object]:
    if not worker["responding"]:
        row = [worker["role"], worker["address"], "", "not responding"]
        return row + [""] * (len(_WORKER_HEADER) - len(row))
    on_host = worker["host_cached_bytes"] and f" + {worker['host_cached_bytes'] / 1e6:.0f} on host"
    on_disk = worker["disk_cached_bytes"] and f" + {worker['disk_cached_bytes'] / 1e6:.0f} on disk"
    return [
        worker["role"] + (" (draining)" if worker["draining"] else ""),
        worker["address"],
        ",".join(map(str, [worker["pid"], *worker["follower_pids"]])),
        f"{worker['device']} {worker['dtype']}",
        worker["threads"],
        f"{worker['pinned_blocks']} of {worker['total_blocks']}",
        worker["running_requests"],
        worker["waiting_requests"],
        worker["shallow_blocks"],
        worker["deep_blocks"],
        f"{worker['cached_bytes'] / 1e6:.0f}{on_host or ''}{on_disk or ''}",
    ]


def _link_row(link: dict[str, Any]) -> list[object]:
    shortest = link.get("handoff_from_tokens")
    verdict = "; ".join(filter(None, [shortest and f"from {shortest} tokens", link["note"]]))
    speed = f"{link['bytes_per_s'] / 1e6:.1f}"
    return [link["prefill"], link["decode"], link["transport"], speed, verdict]
