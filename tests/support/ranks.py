"""Runs a worker's other ranks as plain processes, where Ray would run them as actors."""

import asyncio
import pickle
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def launch(rank, serve):
    with subprocess.Popen([sys.executable, "-P", __file__], stdin=subprocess.PIPE) as follower:

        async def ended():
            while follower.poll() is None:
                await asyncio.sleep(0.1)

        try:
            pickle.dump(serve, follower.stdin)
            follower.stdin.flush()
            yield ended
        finally:
            follower.kill()


async def _follow():
    async with pickle.load(sys.stdin.buffer)("127.0.0.1"):
        await asyncio.to_thread(sys.stdin.buffer.read)  # until the tests have gone


if __name__ == "__main__":
    asyncio.run(_follow())
