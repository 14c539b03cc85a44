"""Meta tensors stand in for a GPU's, so that host waits and kernel launches can be counted."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shoal.kernels.triton.backend import cuda_kernels
from shoal.kernels.triton.noise import draw_noise
from shoal.loadtest.bench.gpu.models import RandomWeights
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.hardware.streams import Fence, GraphRecorder

META = torch.device("meta")


def meta_device(monkeypatch, events):
    """Returns a device that adds "launch", "graph" or "fence" to `events`, and runs nothing."""

    def launch(kernel, *arguments, grid, warmup, **named):
        assert all(x.is_meta for x in arguments if isinstance(x, torch.Tensor)), kernel
        events.append("launch")

    monkeypatch.setattr(type(draw_noise), "run", launch)
    monkeypatch.setattr(Fence, "wait", lambda fence: events.append("fence"))
    monkeypatch.setattr(GraphRecorder, "record", lambda *_: lambda: events.append("graph"))
    monkeypatch.setattr(
        RandomWeights, "read", lambda _, name, *shape: torch.empty(shape, device=META)
    )
    return Device(META, torch.bfloat16, cuda_kernels(90))


class Launches(TorchDispatchMode):
    """Adds "launch" to `events` for each of torch's operators that would run on the GPU."""

    def __init__(self, events):
        super().__init__()
        self._events = events

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        on_device = any(getattr(x, "is_meta", False) for x in tree_leaves(result))
        if on_device and not function.is_view and "empty" not in function.__name__:
            self._events.append("launch")
        return result


class Waits(TorchFunctionMode):
    """Notes each call that would wait for a GPU. Reading any other value raises by itself."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), named=None):
        named, name = named or {}, function.__name__
        tensors = [x for x in tree_leaves((arguments, named)) if isinstance(x, torch.Tensor)]
        on_device = any(x.is_meta for x in tensors)
        if on_device and name == "tolist":
            self.calls.append(name)
            return list(range(len(tensors[0])))
        if on_device and name == "to" and str(arguments[1]) == "cpu":
            self.calls += [] if named.get("non_blocking") else [name]
            return torch.zeros(tensors[0].shape, dtype=tensors[0].dtype)
        result = function(*arguments, **named)
        if on_device and name in ("__getitem__", "__setitem__"):
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            self.calls += [name] * any(isinstance(part, list | range) for part in index)
        from_host = name == "tensor" or any(x.is_cpu and x.dim() for x in tensors)
        if from_host and (on_device or getattr(result, "is_meta", False)):
            assert name in ("tensor", "to", "copy_"), f"{name} mixes the host with the device"
            self.calls += [] if named.get("non_blocking") else [name]
        return result
