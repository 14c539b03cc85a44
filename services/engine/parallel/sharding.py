"""Shards a model's shape for tensor parallelism. `weights/projections.py` shards its tensors."""

from dataclasses import replace

from shoal.services.engine.spec import ModelSpec


def part_of(spec: ModelSpec, ranks: int) -> ModelSpec:
    """Returns one rank's shape. Raises ValueError if the model does not divide among the ranks."""
    if ranks == 1:
        return spec
    if spec.recurrence:
        raise ValueError("a model with recurrent layers cannot be split")

    def divide(count: int, what: str) -> int:
        if count % ranks:
            raise ValueError(f"the model's {count} {what} cannot be shared out among {ranks}")
        return count // ranks

    # With more ranks than key-value heads, neighbouring ranks hold the same one.
    replicas = 1 if ranks % spec.kv_heads else ranks // spec.kv_heads
    experts = spec.experts and replace(
        spec.experts,
        intermediate=divide(spec.experts.intermediate, "channels in an expert"),
        shared_intermediate=divide(spec.experts.shared_intermediate, "channels in an expert"),
    )
    return replace(
        spec,
        kv_heads=divide(spec.kv_heads * replicas, "key-value heads"),
        kv_replicas=replicas,
        heads=divide(spec.heads, "query heads"),
        intermediate=divide(spec.intermediate, "MLP channels"),
        experts=experts,
    )
