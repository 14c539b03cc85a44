"""Opens the prefix index that the settings ask for."""

import logging
import os
from collections.abc import Callable
from functools import partial

from shoal.services.infra.errors import UnavailableError
from shoal.services.scheduler.index.in_process import InProcessIndex
from shoal.services.scheduler.index.in_redis import RedisIndex, RefusedError
from shoal.services.scheduler.index.interface import PrefixIndex

logger = logging.getLogger(__name__)


def index_opener(url: str | None) -> Callable[[], PrefixIndex]:
    """Returns a factory that can be sent to another process, with this one's Redis password."""
    if url is None:
        return InProcessIndex
    return partial(RedisIndex, url, os.environ.get("SHOAL_REDIS_PASSWORD", "").strip() or None)


async def check_redis(url: str) -> None:
    """Raises if Redis refuses the settings. One that is merely down only gets a warning."""
    index = index_opener(url)()
    try:
        await index.find([b""])
    except RefusedError:
        raise
    except UnavailableError as error:
        logger.warning("%s; starting without it", error)
    finally:
        await index.close()
