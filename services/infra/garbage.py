"""Keeps Python's garbage collector from stalling streams."""

import gc

_YOUNG_OBJECTS = 50_000


def settle_collector() -> None:
    """Tunes the collector, in a server that has finished loading."""
    gc.freeze()  # or each full collection would stall every stream to scan the libraries
    # A waiting stream's objects outlive Python's usual 700 allocations, so with a thousand
    # streams they would all be promoted, and full collections would take two fifths of our time.
    gc.set_threshold(_YOUNG_OBJECTS)
