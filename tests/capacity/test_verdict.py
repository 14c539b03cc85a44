"""A verdict names the measure that set it off, and no other."""

from shoal.services.capacity.usage import Usage
from shoal.services.capacity.verdict import Symptoms, diagnose
from support.scheduling import Cluster


def test_a_queue_at_a_pool_that_was_mostly_idle_is_given_as_the_reason():
    cluster, usage = Cluster(), Usage(prefill_busy_s=21)
    for _ in range(10):
        cluster.submit(8000)
    cluster.wait(21, beating=("p1", "d1"))
    usage.advance(cluster.core, 60)
    assert diagnose(usage, [Symptoms()]).advice == (
        "Prefill is the limit: requests queued for prefill workers during 21 s of 60, "
        "8.0 at a time. Add prefill workers, or use a quicker recipe."
    )


def test_the_share_of_busy_time_is_a_reason_only_when_it_is_high():
    def reason(busy_s, late):
        usage = Usage(elapsed_s=60, prefill_worker_s=60, prefill_busy_s=busy_s)
        advice = diagnose(usage, [Symptoms(late_first=late), Symptoms()]).advice
        return advice.removeprefix("Prefill is the limit: ").split(". ")[0]

    assert reason(54, late=False) == "its workers are busy 90% of the time"
    assert reason(21, late=True) == "50% of first tokens are late"
    assert reason(21, late=False) == "Nothing is at its limit."
