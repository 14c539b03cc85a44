"""Tests the decode core on a toy model of integers, against decoding one token at a time."""

import random
import zlib
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.services.engine.sampling.drafter import Drafter
from shoal.services.recipes.checking import Attended, Checker, filled_flags
from shoal.services.recipes.recipe import Recipe
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.plan import DecodeResult, SequenceResult
from shoal.services.workers.decode.sequence import DecodeSequence

RECIPE, SPEED, PROMPT, END = Recipe(1, decode_repair=4), PrefillSpeed(1e-4, 1e-7), 200, 99
# A seed, the length of the answer, and the share of it that an earlier attempt sent.
REQUESTS = st.tuples(st.integers(0, 999), st.integers(1, 60), st.floats(0, 1))


class ToyModel:
    """Mostly counts upward. What a row gives depends on all the rows and repairs that it saw."""

    def __init__(self, prompt):
        self.cache = dict(enumerate(hash((at, token)) for at, token in enumerate(prompt)))
        self.repaired = []

    def row(self, position, token):
        seen = self.cache[position - 1], token, self.repaired
        self.cache[position] = state = zlib.crc32(repr(seen).encode())
        drawn = (token + 1) % 20 if state % 8 else END if state % 400 == 0 else state % 20
        return drawn, Attended([(state % PROMPT, 1.0 if state % 5 == 0 else 0.005)], 0.5)


def checker():
    return Checker(RECIPE, filled_flags(PROMPT, [range(4, PROMPT - 20)]))


def one_at_a_time(prompt, count):
    model, reference_checker, tokens = ToyModel(prompt), checker(), [*prompt]
    while len(tokens) < PROMPT + count and tokens[-1] != END:
        drawn, attended = model.row(len(tokens) - 1, tokens[-1])
        if rows := reference_checker.take_repair(len(tokens) - 1, attended):
            model.repaired += rows
        else:
            tokens.append(drawn)
    return tokens[PROMPT:], model.repaired


def execute(plan, models, duration_s, running=None):
    for repair in plan.repairs:
        models[repair.blocks[0]].repaired += repair.positions
    results = []
    for rows in plan.sequences:
        tokens = rows.tokens or running.sequences[rows.follows_row].drawn
        inputs = enumerate([*tokens, *rows.draft], rows.start)
        outputs = [models[rows.blocks[0]].row(*row) for row in inputs]
        drawn, checked = (
            outputs[len(outputs) - rows.drawn_rows :],
            outputs[len(outputs) - rows.checked_rows :],
        )
        results.append(
            SequenceResult([output[0] for output in drawn], [output[1] for output in checked])
        )
    return DecodeResult(plan, results, duration_s)


def prompt_of(seed):
    return [(at + seed) % 20 for at in range(PROMPT - 1)] + [random.Random(seed).randrange(20)]


def sequence_of(block, known, count):
    max_length = PROMPT + count
    sequence = DecodeSequence(known, [block], PROMPT - 1, max_length, max_length, [END])
    return replace(sequence, drafter=Drafter(known, max_length, 100), checker=checker())


def run(core, sequences, models, duration_s=lambda plan: 0.01):
    """Returns each sequence's events."""
    events, unfinished = {sequence.id: [] for sequence in sequences}, [*sequences]
    running = None
    while unfinished:
        plan = core.plan(unfinished, SPEED, running and running.plan)
        result = execute(plan, models, duration_s(plan), running) if plan.sequences else None
        result, running = running or (None if plan.runs_ahead else result), result
        running = running if plan.runs_ahead else None
        for event in core.apply(result) if result else ():
            events[event.id].append(event)
            unfinished = [
                sequence
                for sequence in unfinished
                if sequence.id != event.id or not event.finish_reason
            ]
    return list(events.values())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=4),
    chunk_tokens=st.integers(1, 40),
    max_batch=st.integers(1, 4),
    speculative_tokens=st.sampled_from([0, 0, 1, 3, 8]),
    runs_ahead=st.booleans(),
)
def test_batching_drafts_running_ahead_and_resuming_change_neither_tokens_nor_repairs(
    requests, chunk_tokens, max_batch, speculative_tokens, runs_ahead
):
    models, sequences, expected = [], [], []
    for block, (seed, count, resumed_share) in enumerate(requests):
        answer, repaired = one_at_a_time(prompt_of(seed), count)
        sent = int(resumed_share * (len(answer) - 1))
        models.append(ToyModel(prompt_of(seed)))
        sequences.append(sequence_of(block, prompt_of(seed) + answer[:sent], count))
        expected.append((answer[sent:], repaired))
    core = DecodeCore(2, 16, chunk_tokens, max_batch, speculative_tokens, runs_ahead)
    for model, events, (rest, repaired) in zip(
        models, run(core, sequences, models), expected, strict=True
    ):
        assert [token for event in events for token in event.tokens] == rest
        assert model.repaired == repaired
        assert sum(event.mended for event in events) == len(repaired)
        assert events[-1].finish_reason == ("stop" if rest[-1] == END else "length")


def drafted_with(row_s):
    core, models = DecodeCore(2, 16, 64, 4, 7), [ToyModel(prompt_of(seed)) for seed in range(20)]
    for seed in range(20):
        sequence = replace(sequence_of(seed, prompt_of(seed), 100), checker=None)
        run(core, [sequence], models, lambda plan: 1 + row_s * len(plan.sequences[0].draft))
    return core


def test_drafts_go_on_where_rows_are_cheap_and_stop_where_they_cost_a_step():
    cheap, costly = drafted_with(0.05), drafted_with(1.0)
    assert 500 < cheap.accepted_tokens < cheap.drafted_tokens
    assert costly.drafted_tokens < cheap.drafted_tokens / 10


def test_a_sequence_with_a_repair_in_a_shared_block_waits_for_one_of_its_own():
    sequence = replace(sequence_of(0, prompt_of(0), 9), drafter=None, shared={2, 3, 9})
    core = DecodeCore(2, 16, 64, 4, 0)
    (event,) = core.apply(
        DecodeResult(
            core.plan([sequence], SPEED), [SequenceResult([7], [Attended([(40, 1)], 1)])], 1
        )
    )
    assert (event.tokens, event.must_wait) == ([], True)
    assert sequence.blocks_to_unshare(16) == [2, 3]


def test_a_draft_continues_the_longest_match_and_stops_when_guesses_keep_failing():
    drafter = Drafter([1, 2, 3, 4, 5, 6, 7, 3, 4, 8, 9, 1, 2, 3, 4], 999, 1000)
    assert drafter.draft(3, 0.1) == [5, 6, 7]
    for unseen in range(100, 140):
        for token in (unseen, 1, 2):
            drafter.append(token)
    assert (drafter.draft(1, 0.01), drafter.draft(1, 0.2)) == ([139], [])


def test_a_draft_stops_short_of_an_image():
    assert Drafter([1, 2, 3, 4, 1009, 1010, 5, 1, 2, 3], 99, 1000).draft(7, 0.001) == [4]
