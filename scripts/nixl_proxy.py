"""Joins two vLLM servers into one: a prompt is prefilled on the first, and decoded on the second.

The first is asked for one token and keeps the prompt's blocks. Its reply says where they are, and
the second reads them over NIXL.
"""

from argparse import ArgumentParser
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
from aiohttp import web


class Proxy:
    """Sends each completion to the prefill server, and then to the decode server."""

    def __init__(self, prefill_url: str, decode_url: str) -> None:
        self._prefill_url = prefill_url
        self._decode_url = decode_url

    async def connected(self, app: web.Application) -> AsyncIterator[None]:
        """Holds the client session.

        It keeps no connection, since a server may close an idle one while we are paused.
        """
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout()
        ) as self._session:
            yield

    async def models(self, request: web.Request) -> web.StreamResponse:
        async with self._session.get(self._decode_url + request.path) as reply:
            return await _relay(request, reply)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        prefill_body = body | {
            "max_tokens": 1,
            "stream": False,
            "stream_options": None,
            "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
        }
        async with self._session.post(self._prefill_url + request.path, json=prefill_body) as reply:
            if not reply.ok:
                return await _relay(request, reply)
            body["kv_transfer_params"] = (await reply.json()).get("kv_transfer_params")
        if not body["kv_transfer_params"]:
            return web.json_response({"error": "the prefill server kept no blocks"}, status=502)
        async with self._session.post(self._decode_url + request.path, json=body) as reply:
            return await _relay(request, reply)


async def _relay(request: web.Request, reply: aiohttp.ClientResponse) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status)
    response.content_type = reply.content_type
    with suppress(ConnectionResetError):  # the client has left
        await response.prepare(request)
        async for data in reply.content.iter_any():
            await response.write(data)
    return response


def make_app(prefill_url: str, decode_url: str) -> web.Application:
    proxy, app = Proxy(prefill_url, decode_url), web.Application()
    app.cleanup_ctx.append(proxy.connected)
    app.add_routes(
        [web.get("/v1/models", proxy.models), web.post("/v1/completions", proxy.complete)]
    )
    return app


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("prefill_url")
    parser.add_argument("decode_url")
    arguments = parser.parse_args()
    app = make_app(arguments.prefill_url, arguments.decode_url)
    web.run_app(app, host="127.0.0.1", port=arguments.port, access_log=None)


if __name__ == "__main__":
    main()
