"""Finds actors, and ends those that hang. Ray restarts a dead one, but never sees a frozen one."""

import asyncio
import logging
from typing import Any

from shoal.services.infra.errors import LostError, ShoalError, first_line

_START_TIMEOUT_S = 1800  # a worker on another node may have to download the model
_RETRY_S = 0.5
logger = logging.getLogger(__name__)


async def locate(actor: Any, name: str = "the scheduler") -> str:
    """Returns an actor's address once its server is up. Raises LostError if the actor has died."""
    import ray

    try:
        outcome: str | ShoalError = await actor.address.remote()
    except ray.exceptions.RayError as error:
        raise LostError(f"{name} died: {first_line(error)}") from error
    if isinstance(outcome, ShoalError):
        raise outcome
    return outcome


async def wait_for_start(actor: Any, name: str) -> str:
    """Returns an actor's address, or raises ShoalError if it takes too long to start."""
    try:
        async with asyncio.timeout(_START_TIMEOUT_S):
            return await locate(actor, name)
    except TimeoutError as error:
        raise ShoalError(
            f"{name} did not start within {_START_TIMEOUT_S} s; are Ray's CPUs and GPUs free?"
        ) from error


async def supervise(actor: Any, name: str, timeout_s: float) -> None:
    """Restarts an actor whenever it is unhealthy or silent.

    Killing a frozen worker also ends any read from it, which frees those blocks.
    """
    import ray

    while True:
        try:
            await wait_for_start(actor, name)
            while await _is_healthy(actor, timeout_s):
                await asyncio.sleep(timeout_s / 5)
            problem = "a step has hung, or it has lost its device or a rank"
        except (LostError, ray.exceptions.RayError):
            await asyncio.sleep(_RETRY_S)
            continue
        except TimeoutError:
            problem = f"it has not answered for {timeout_s:g} s"
        except ShoalError as error:
            problem = str(error)
        logger.warning("restarting %s: %s", name, problem)
        await asyncio.to_thread(ray.kill, actor, no_restart=False)
        await asyncio.sleep(timeout_s)


async def _is_healthy(actor: Any, timeout_s: float) -> bool:
    async with asyncio.timeout(timeout_s):
        return bool(await actor.is_healthy.remote())
