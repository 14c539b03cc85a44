"""Writes planned requests' prompts in common words, each of which is usually one token."""

import secrets
from random import Random

from shoal.loadtest.traffic.planned import PlannedCall

WORDS = """
time year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work night point home water room
mother area money story fact month book eye job word business issue side kind head house service
friend father power hour game line end member law car city name team minute idea body back face
level office door health person art war history party result change morning reason research girl
moment air teacher force education foot boy age policy music market sense nation plan college
interest death experience effect class control care field role effort rate heart show leader light
voice wife mind price report decision son view town road arm value building action model season
""".split()  # noqa: SIM905

Message = dict[str, str]


class PromptWriter:
    """Writes one run's prompts.

    No two runs have the same text, so none gains from what an earlier one left cached.
    """

    def __init__(self) -> None:
        self._run = secrets.token_hex(8)
        self._rng = Random()

    def text(self, request: PlannedCall) -> str:
        """Returns a prompt in which equal pieces have equal words."""
        words: list[str] = []
        for piece, end in zip(request.pieces, request.piece_ends(), strict=True):
            if end > len(words):
                words += Random(f"{self._run} {piece}").choices(WORDS, k=end - len(words))
        words += self._rng.choices(WORDS, k=request.prompt_tokens - len(words))
        return " " + " ".join(words)

    def opening(self, request: PlannedCall, system_pieces: int) -> list[Message]:
        """Returns a conversation's first messages: the shared system prompt, and a task."""
        words, ends = self.text(request).split(), [0, *request.piece_ends()]
        end = ends[system_pieces]
        system, task = " ".join(words[:end]), " ".join(words[end:] or WORDS[:1])
        return [{"role": "system", "content": system}, {"role": "user", "content": task}]

    def result(self, tokens: int) -> Message:
        """Returns a tool's result. It is the user's message, which every template writes alike."""
        return {"role": "user", "content": " ".join(self._rng.choices(WORDS, k=max(tokens, 1)))}
