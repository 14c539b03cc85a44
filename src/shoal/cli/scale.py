"""Set a running service's numbers of workers. Those that leave finish their requests first."""

import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from shoal.cli import flags
from shoal.services.infra.errors import ShoalError
from shoal.services.scheduler.core.messages import ROLES

_POLL_S = 0.5


def add_arguments(parser: ArgumentParser) -> None:
    for role in ROLES:
        parser.add_argument(f"--{role}", type=int, metavar="N", help="by default, as it is now")
    parser.add_argument(
        "--wait-s",
        type=flags.duration(flags.not_negative),
        default=900,
        metavar="S",
        help="for the change to be complete; 0 returns at once (default: 900)",
    )
    flags.add_service(parser, ["http_port"])


def run(arguments: Namespace) -> None:
    from shoal import admin

    counts = {role: n for role in ROLES if (n := getattr(arguments, role)) is not None}
    if not counts:
        raise ShoalError("give --prefill N, --decode M, or both")
    url, key, tls = flags.http_url(arguments), flags.admin_key(), flags.tls_from(arguments)
    wanted = admin.scale(url, counts, key, tls)
    layout = f"{wanted['prefill']} prefill and {wanted['decode']} decode workers"
    note = "; the autoscaler goes on from there" if wanted["autoscale"] else ""
    print(f"Scaling to {layout}{note}", file=sys.stderr)
    if not arguments.wait_s:
        return
    deadline_s = time.monotonic() + arguments.wait_s
    while time.monotonic() < deadline_s:
        with suppress(ShoalError):  # the scheduler may be restarting
            state = admin.status(url, key, tls)
            if any(state["scaling"][role] != wanted[role] for role in ROLES):
                break
            if admin.is_settled(state):
                print(f"Ready: {layout}")
                return
        time.sleep(_POLL_S)
    else:
        raise ShoalError(
            f"the change is not complete after {arguments.wait_s:g} s, and goes on; "
            "Ray may be waiting for a node, or see the service's log"
        )
    raise ShoalError(f"the service was scaled again meanwhile: {state['scaling']['reason']}")
