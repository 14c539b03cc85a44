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
    shared_intermediate: int = 0  # of an expert that every token goes through


@dataclass(frozen=True)
class RecurrenceSpec:
    layers: frozenset[int]  # which have a gated delta net in place of attention
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    receivers: int  # of the convolution

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_width + self.value_width

    @property
    def memory_bytes(self) -> int:
        """Of one sequence in one layer."""
        return 4 * ((self.receivers - 1) * self.channels + self.key_dim * self.value_width)


@dataclass(frozen=True)
class VisionSpec:
    """The encoder takes square tiles. A video's frame is one, and an image may be several."""

    side: int  # of a tile, in pixels
    tokens: int  # of a tile
    placeholder: int  # the token that stands for a tile in the text
    longest_side: int  # that an image is brought to
    frames_per_s: float
    most_frames: int
    parameters: int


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
    recurrence: RecurrenceSpec | None = None
    vision: VisionSpec | None = None
    unturned: int = 0  # channels of a head that RoPE leaves alone
    gated_attention: bool = False
    norms_less_one: bool = False  # as their weights are stored

    def is_recurrent(self, layer: int) -> bool:
        return self.recurrence is not None and layer in self.recurrence.layers

    def attending(self, layers: range) -> list[int]:
        return [layer for layer in layers if not self.is_recurrent(layer)]

    def planes_below(self, layer: int) -> int:
        """The cache has a plane of pages for each layer that attends."""
        return len(self.attending(range(layer))) if self.recurrence else layer

    @property
    def planes(self) -> int:
        return self.planes_below(self.layers)

    def state_bytes(self, below: int) -> int:
        """One sequence's, in the recurrent layers below this one."""
        each = self.recurrence.memory_bytes if self.recurrence else 0
        return each * (below - self.planes_below(below))

    @property
    def kv_width(self) -> int:
        """Numbers cached for one token in one layer."""
        return 2 * self.kv_heads * self.head_dim

    @property
    def token_width(self) -> int:
        """Likewise in all the layers."""
        return self.planes * self.kv_width

    @property
    def layer_parameters(self) -> int:
        """Weights in all the layers' matrix products."""
        by_head = (2 + self.gated_attention) * self.heads * self.head_dim
        outputs = self.planes * by_head + self.token_width + self.layers * 3 * self.intermediate
        if net := self.recurrence:
            outputs += len(net.layers) * (net.channels + 2 * net.value_width + 2 * net.value_heads)
        if own := self.experts:
            shared = own.shared_intermediate and 3 * own.shared_intermediate + 1
            outputs += len(own.layers) * (own.count + shared - 3 * self.intermediate)
        return self.hidden * outputs + self.expert_parameters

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
        return self.active_parameters / (self.planes * self.heads * self.head_dim)
