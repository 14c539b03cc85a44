"""A request that kills every worker which it reaches is found, and no other request fails."""

from concurrent.futures import ThreadPoolExecutor

from shoal.proto import worker_pb2 as pb
from support.faults import Proxy
from support.models import TOKENS
from support.services import LocalService, failure_of, tokens_of

DEADLY = [301, 302, 303, 304] * 4
ON_THE_WIRE = pb.DecodeRequest(tokens=DEADLY).SerializeToString()
STREAM = {"max_tokens": 300, "ignore_eos": True}


def test_a_deadly_request_kills_three_workers_at_most_and_is_then_refused(tiny):
    restarts = []

    def restart(proxy):
        service.stop(next(worker for worker in service.local("decode") if worker.proxy is proxy))
        service.add("decode")

    class Fragile(Proxy):
        async def _pump(self, reader, writer):
            write = writer.write

            def write_or_die(data):
                if ON_THE_WIRE in data:
                    self.frozen = True
                    restarts.append(supervisor.submit(restart, self))
                else:
                    write(data)

            writer.write = write_or_die
            await super()._pump(reader, writer)

        async def __aexit__(self, *exception):
            self.frozen = False
            await super().__aexit__(*exception)

    prompts = [TOKENS[start:][:20] for start in (0, 20, 40, 60)]
    with (
        LocalService(tiny, proxied=Fragile, prefill=0, decode=2) as service,
        ThreadPoolExecutor(1) as supervisor,
    ):
        streams = [service.stream(token_ids=prompt, **STREAM) for prompt in prompts]
        firsts = [next(stream) for stream in streams]
        refusals = [failure_of(service.generate, token_ids=DEADLY)]
        answers = [[first, *stream] for first, stream in zip(firsts, streams, strict=True)]
        refusals.append(failure_of(service.generate, token_ids=DEADLY))
        for done in restarts:
            done.result()
        undisturbed = service.generate(batch=[{"token_ids": p} for p in prompts], **STREAM).answers
    message = (
        "request: it crashed a worker that was running nothing else, "
        "so it is refused for 10 minutes"
    )
    assert (refusals, len(restarts)) == (2 * [("INVALID_ARGUMENT", message)], 3)
    assert [*map(tokens_of, answers)] == [answer.token_ids for answer in undisturbed]
    assert max(replies[-1].report.retries for replies in answers) in (1, 2)
