"""Plans a decode worker's steps and applies their results, with no tensors, I/O or clock.

A sequence may have any number of rows in a step, and keeps those up to the first that fails. A row
fails if it follows a rejected draft token, or if it attends to filled rows that must be repaired
first. The output is therefore the same as with one row in each step.

A step that runs ahead is planned as if all the rows of the running one will be kept. Where one then
fails, that sequence's rows in the later step are dropped. They wrote only past its final rows.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from shoal.services.recipes.checking import CHECKED_ROWS, Repair
from shoal.services.scheduler.core.chunking import paced_budget, plan_chunks
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.workers.decode.plan import (
    DecodePlan,
    DecodeResult,
    SequenceEvent,
    SequencePlan,
    SequenceResult,
)
from shoal.services.workers.decode.sequence import DecodeSequence
from shoal.services.workers.decode.speculation import DraftCost

# The share of a chunk for prompt logprobs. Only a decode worker computes them, however long the
# prompt, and its streams wait meanwhile.
_SCORING_SHARE = 1 / 8


class DecodeCore:
    """The scheduler of a decode worker's steps. A *stream* is a sequence with one token to run."""

    def __init__(
        self,
        layers: int,
        block_size: int,
        chunk_tokens: int,
        max_batch: int,
        speculative_tokens: int,
        can_run_ahead: bool = False,
    ) -> None:
        self.layers = layers
        self._block_size = block_size
        self._chunk_tokens = chunk_tokens
        self._max_batch = max_batch
        self._speculative_tokens = speculative_tokens
        self._can_run_ahead = can_run_ahead
        self._draft_cost = DraftCost()
        self._sequences: dict[int, DecodeSequence] = {}
        self.stream_step_s = 0.0  # the duration of the latest step that had only streams
        self.drafted_tokens = 0  # since the worker started
        self.accepted_tokens = 0

    def plan(
        self,
        sequences: Sequence[DecodeSequence],
        speed: PrefillSpeed,
        running: DecodePlan | None = None,
        late: Collection[int] = (),
    ) -> DecodePlan:
        """Plans a step for the sequences, which come oldest first.

        While another step is `running`, the plan either runs ahead of it or is empty. `late` names
        the sequences for which that step is known to draw no token.
        """
        self._sequences = {sequence.id: sequence for sequence in sequences}
        batch = [sequence for sequence in sequences[: self._max_batch] if sequence.id not in late]
        streams = [sequence for sequence in batch if sequence.remaining == 1]
        drafts = {sequence: self._draft(sequence, len(streams)) for sequence in streams}
        is_ready = self._can_run_ahead and not any(drafts.values())
        runs_ahead = is_ready and all(sequence.can_run_ahead for sequence in batch)
        if running is not None and not runs_ahead:
            return DecodePlan()
        earlier = {
            rows.id: (row, rows.end)
            for row, rows in enumerate(running.sequences if running else ())
            if self._continues(rows)
        }
        starts = {one: earlier[one.id][1] if one.id in earlier else one.computed for one in batch}
        plans, repairs = [], []
        for sequence, count in self._row_counts(starts, speed).items():
            rows = _plan_rows(sequence, starts[sequence], count, drafts.get(sequence, ()))
            if sequence.id in earlier:
                follows_row = None if rows.tokens else earlier[sequence.id][0]
                rows = replace(rows, opening=0, follows_row=follows_row)
            elif sequence.checker and sequence.repair:
                split = sequence.checker.split
                repairs.append(Repair(split, sequence.repair, sequence.blocks, sequence.copies))
            plans.append(rows)
        return DecodePlan(plans, repairs, runs_ahead)

    def apply(self, result: DecodeResult) -> list[SequenceEvent]:
        """Returns an event for each planned sequence whose rows are not to be dropped."""
        plan = result.plan
        if all(rows.is_stream for rows in plan.sequences) and not plan.repairs:
            drafted = sum(len(rows.draft) for rows in plan.sequences)
            self._draft_cost.note(len(plan.sequences), drafted, result.duration_s)
            self.stream_step_s = result.duration_s
        return [
            self._apply(self._sequences[rows.id], rows, outcome)
            for rows, outcome in zip(plan.sequences, result.sequences, strict=True)
            if self._continues(rows)
        ]

    def _continues(self, rows: SequencePlan) -> bool:
        """Returns whether the rows' sequence is still here, and has kept all earlier rows."""
        return rows.id in self._sequences and self._sequences[rows.id].computed == rows.start

    def _row_counts(
        self, starts: Mapping[DecodeSequence, int], speed: PrefillSpeed
    ) -> dict[DecodeSequence, int]:
        """Returns the rows to run of each sequence that has any, given where each has come to."""
        known = {sequence: len(sequence.tokens) - start for sequence, start in starts.items()}
        # With no known token it follows the running step, and wastes a row if it ends there.
        counts = {one: 1 for one, count in known.items() if count or one.spare_tokens > 0}
        if prompts := [sequence for sequence, count in known.items() if count > 1]:
            streams = [sequence for sequence in counts if known[sequence] <= 1]
            budget = self._prompt_budget(streams, prompts, speed)
            chunks = plan_chunks([known[sequence] for sequence in prompts], budget)
            counts.update(zip(prompts, chunks, strict=True))
        return {sequence: count for sequence, count in counts.items() if count}

    def _apply(
        self, sequence: DecodeSequence, rows: SequencePlan, outcome: SequenceResult
    ) -> SequenceEvent:
        """Keeps a sequence's rows up to the first that fails, and releases their tokens."""
        sequence.mended += len(sequence.repair)
        sequence.repair, sequence.copies, sequence.opening = (), (), 0
        self.drafted_tokens += len(rows.draft)
        first_checked, first_drawn = rows.end - rows.checked_rows, rows.end - rows.drawn_rows
        sequence.computed = min(first_checked, first_drawn)
        released: list[int] = []
        reason, must_wait = "", False
        for position in range(sequence.computed, rows.end):
            if sequence.checker and position >= first_checked:
                attended = outcome.attended[position - first_checked]
                if repair := sequence.checker.take_repair(position, attended):
                    sequence.repair = repair
                    must_wait = bool(sequence.blocks_to_unshare(self._block_size))
                    break
            if position >= first_drawn and not outcome.drawn:
                must_wait = True
                break
            sequence.computed += 1
            if position >= first_drawn:
                released.append(outcome.drawn[len(released)])
                reason = _append(sequence, released[-1])
                if released != [*rows.draft[: len(released)]]:
                    break
                self.accepted_tokens += 1
                if reason:
                    break
        must_wait |= len(sequence.tokens) > sequence.room
        event = SequenceEvent(sequence.id, released, finish_reason=reason, must_wait=must_wait)
        if released:
            event, sequence.mended = replace(event, mended=sequence.mended), 0
        return event

    def _draft(self, sequence: DecodeSequence, streams: int) -> Sequence[int]:
        if sequence.drafter is None or sequence.opening:
            return ()
        most = min(self._speculative_tokens, sequence.spare_tokens)
        return sequence.drafter.draft(most, self._draft_cost.least_chance(streams))

    def _prompt_budget(
        self,
        streams: Sequence[DecodeSequence],
        prompts: Sequence[DecodeSequence],
        speed: PrefillSpeed,
    ) -> int:
        """Returns how many prompt tokens a step may run within the streams' latency targets."""
        targets_s = [sequence.tbt_target_s for sequence in streams if sequence.tbt_target_s]
        if not targets_s:
            is_scoring = any(sequence.scores_prompt for sequence in prompts)
            share = _SCORING_SHARE if is_scoring and streams else 1
            return max(int(share * self._chunk_tokens), 1)
        furthest = max(sequence.computed for sequence in prompts)
        token_s = self.layers * speed.span_s(furthest, furthest + 1)
        return paced_budget(self._chunk_tokens, min(targets_s), self.stream_step_s, token_s)


def _plan_rows(
    sequence: DecodeSequence, start: int, count: int, draft: Sequence[int]
) -> SequencePlan:
    """Plans at most `count` of the sequence's known tokens, and the draft that follows them."""
    end, checked = start + count, 0
    if start < sequence.narrow_from:
        end = min(end, sequence.narrow_from)
    if (checker := sequence.checker) and checker.has_filled_rows:
        first_checked = max(checker.first_checked, start)
        end = min(end, first_checked + CHECKED_ROWS)
        checked = max(end + len(draft) - first_checked, 0)
    return SequencePlan(
        sequence.id,
        start,
        sequence.tokens[start:end],
        sequence.blocks,
        draft,
        drawn_rows=1 + len(draft) if end >= len(sequence.tokens) else 0,
        checked_rows=checked,
        opening=sequence.opening,
        is_narrow=start >= sequence.narrow_from,
    )


def _append(sequence: DecodeSequence, token: int) -> str:
    """Appends the token, and returns the finish reason, or "" if the answer goes on."""
    sequence.tokens.append(token)
    if sequence.drafter is not None:
        sequence.drafter.append(token)
    if token in sequence.end_tokens:
        return "stop"
    return "length" if len(sequence.tokens) == sequence.max_length else ""
