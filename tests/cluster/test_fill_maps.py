"""Fill maps reach the workers that need them, however large they are."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from shoal.cluster.pools import setup_for
from shoal.services.config.hardware import Node
from shoal.services.config.plan import plan_service
from shoal.services.config.settings import Settings
from shoal.services.recipes.fill import FillMap
from shoal.services.recipes.profile import Profile
from support.models import SHALLOW

# It runs in a process of its own, since nothing may import Ray before `connected_ray`.
LARGER_THAN_THE_STORE = """
import torch
from shoal.cluster import actors, connection
from shoal.services.recipes.fill import FillMap

connection._OBJECT_STORE_BYTES = 80 * 2**20
with connection.connected_ray(None, 0):
    import ray

    stored = actors.store(FillMap(torch.ones(100, 2**18), torch.zeros(100)), False)

    @ray.remote(num_cpus=0)
    def weight_bytes():
        fill_map, _ = ray.get(ray.cloudpickle.loads(stored))
        return fill_map.weight.nbytes

    print(ray.get(weight_bytes.remote()))
"""


def test_a_decode_worker_is_sent_just_the_maps_that_it_fills_with(tiny):
    checked = replace(SHALLOW.recipes["fast"], split=2, decode_repair=4)
    maps = {**SHALLOW.maps, ("fused", 2): FillMap(torch.ones(128, 64), torch.zeros(128))}
    profile = Profile({**SHALLOW.recipes, "checked": checked}, maps)
    plan = plan_service(Settings(model=tiny.name, dtype="float32"), tiny, profile, [Node(2, 0)])
    prefill, decode = (setup_for(role, plan.worker).profile for role in ("prefill", "decode"))
    assert prefill.maps.keys() == profile.maps.keys()
    assert decode.maps.keys() == {("fused", 2)}
    assert decode.recipes == profile.recipes


@pytest.mark.long
def test_maps_that_are_larger_than_rays_object_store_still_arrive():
    command = [sys.executable, "-P", "-c", LARGER_THAN_THE_STORE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert str(100 * 2**20) in done.stdout.split()
