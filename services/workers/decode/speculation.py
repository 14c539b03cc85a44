"""Decides how likely a drafted token must be, to be worth a row in the next step."""

_INITIAL_ROW_COST = 0.25
_ROW_COST_BOUNDS = 0.03, 1.5  # clamp a measurement, which a busy host may have distorted
_LEARNING_RATE, _DECAY_RATE = 0.1, 0.002  # the shares by which one step moves the cost
_MARGIN = 1.3  # a row must be expected to gain this many times its cost


class DraftCost:
    """Measures what a drafted row costs, relative to an ordinary decode token.

    A row is nearly free beside one stream, whose step mostly reads weights, and costs almost a
    whole token in a large batch. So each size of batch has a cost of its own.
    """

    def __init__(self) -> None:
        self._plain_s: dict[int, float] = {}  # the latest step with no drafts, by its streams
        self._costs: dict[int, float] = {}

    def least_chance(self, streams: int) -> float:
        """Returns the lowest chance of acceptance at which a token is worth drafting."""
        return _MARGIN * self._costs.get(streams.bit_length(), _INITIAL_ROW_COST)

    def note(self, streams: int, drafted: int, duration_s: float) -> None:
        """Records the duration of a step that had only streams and their drafts."""
        cost = self._costs.get(streams.bit_length(), _INITIAL_ROW_COST)
        if not drafted:
            self._plain_s[streams] = duration_s
            # A spell of slow steps must not rule out drafts for ever.
            cost -= _DECAY_RATE * max(cost - _INITIAL_ROW_COST, 0)
        elif plain_s := self._plain_s.get(streams):
            measured = (duration_s / plain_s - 1) * streams / drafted
            cost += _LEARNING_RATE * (
                min(max(measured, _ROW_COST_BOUNDS[0]), _ROW_COST_BOUNDS[1]) - cost
            )
        self._costs[streams.bit_length()] = cost
