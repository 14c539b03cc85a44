"""The fuzzer's images reach the decoder, and hurt no other request."""

from itertools import count, islice

from shoal.loadtest.fuzz.growth import case_of
from shoal.loadtest.fuzz.run import fuzz
from shoal.services.engine.weights.checkpoint import open_checkpoint
from support.images import save_tiny_vision_model
from support.services import LocalService

WAYS = ("pixels", "scans", "frames", "comments", "changed")


def test_images_grown_in_every_way_are_served_or_refused(tmp_path):
    images = [
        *islice((c for c in (case_of(s, 2**15) for s in count()) if "url: a " in c.change), 30)
    ]
    cases = [case for way in WAYS for case in [c for c in images if way in c.change][:2]]
    with LocalService(open_checkpoint(str(save_tiny_vision_model(tmp_path)))) as service:
        outcomes = list(fuzz(service.address, service.url, cases))
    assert [f"{outcome.case}: {outcome.fault}" for outcome in outcomes if outcome.fault] == []
    served = " ".join(outcome.case.change for outcome in outcomes if outcome.status == "OK")
    assert [way for way in WAYS[:-1] if way not in served] == []
