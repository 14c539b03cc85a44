"""Runs a worker's other ranks as plain processes, where Ray would run them as actors."""

import asyncio
import multiprocessing
from contextlib import contextmanager

from support.forking import Forked


@contextmanager
def launch(rank, serve):
    follower = Forked(_follow, serve)

    async def ended():
        while follower.poll() is None:
            await asyncio.sleep(0.1)

    try:
        yield ended
    finally:
        follower.kill()
        follower.wait()


def _follow(serve):
    async def serve_until_the_tests_end():
        async with serve("127.0.0.1"):
            await asyncio.to_thread(multiprocessing.parent_process().join)

    asyncio.run(serve_until_the_tests_end())
