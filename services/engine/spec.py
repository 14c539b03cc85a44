"""A model's shape, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's stretching of RoPE's slow frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class YarnScaling:
    """YaRN slows the later pairs of channels by `factor`, blending from one pair to another."""

    factor: float
    last_kept_pair: float
    first_slowed_pair: float
    score_scale: float  # of every attention score


@dataclass(frozen=True)
class ExpertSpec:
    layers: frozenset[int]  # which have experts in place of one MLP
    count: int
    chosen: int  # by each token
    intermediate: int
    normalised: bool  # whether the chosen ones' shares sum to 1


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | YarnScaling | None
    tied_embeddings: bool
    head_norms: bool = False  # on queries and keys, before RoPE
    window: int | None = None  # the most positions that a token sees, its own included
    experts: ExpertSpec | None = None

    @property
    def kv_width(self) -> int:
        """Numbers cached for one token in one layer."""
        return 2 * self.kv_heads * self.head_dim

    @property
    def layer_parameters(self) -> int:
        """Weights in all the layers' matrix products."""
        attention = self.layers * (2 * self.heads * self.head_dim + self.kv_width)
        mixed = len(self.experts.layers) if self.experts else 0
        routers = mixed * self.experts.count if self.experts else 0
        dense = (self.layers - mixed) * 3 * self.intermediate
        return self.hidden * (attention + routers + dense) + self.expert_parameters

    @property
    def expert_parameters(self) -> int:
        own = self.experts
        return len(own.layers) * own.count * 3 * self.hidden * own.intermediate if own else 0

    @property
    def active_parameters(self) -> int:
        """Those of the layers' weights that one token is multiplied by."""
        own = self.experts
        idle = self.expert_parameters * (own.count - own.chosen) // own.count if own else 0
        return self.layer_parameters - idle

    @property
    def attention_parity_tokens(self) -> float:
        """The prompt length at which attention takes as much arithmetic as the products."""
        return self.active_parameters / (self.layers * self.heads * self.head_dim)
