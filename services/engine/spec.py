"""A model's shape, as plain data."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's RoPE scaling, which lowers the low frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class YarnScaling:
    """YaRN's RoPE scaling, which divides the later pairs' frequencies by `factor`, on a ramp."""

    factor: float
    ramp_start: float  # the last pair of channels that is left unscaled
    ramp_end: float  # the first that is fully scaled
    score_scale: float  # multiplies every attention score


@dataclass(frozen=True)
class LinearScaling:
    """RoPE scaling that divides every frequency by `factor`."""

    factor: float


RopeScaling = Llama3Scaling | YarnScaling | LinearScaling


@dataclass(frozen=True)
class AttentionSpec:
    """What one layer's attention sees, and how it encodes positions."""

    rope_theta: float | None  # None in a layer without RoPE
    rope_scaling: RopeScaling | None = None
    window: int | None = None  # the sliding window, which counts a token's own position
    sinks: bool = False  # whether each head's softmax has a learned logit that takes no value


@dataclass(frozen=True)
class ClampedSwiglu:
    """The activation of gpt-oss, which clamps both of its inputs."""

    alpha: float  # multiplies the sigmoid's input
    limit: float


Activation = Literal["silu", "gelu_tanh"] | ClampedSwiglu


@dataclass(frozen=True)
class SigmoidRouting:
    """DeepSeek-V3's routing, which picks the best groups of experts and then the best in those."""

    groups: int
    chosen_groups: int
    scale: float  # multiplies the routing weights


@dataclass(frozen=True)
class ExpertSpec:
    """The shape of a model's mixture-of-experts layers."""

    layers: frozenset[int]  # which have experts in place of one MLP
    count: int
    chosen: int  # the experts that each token is routed to
    intermediate: int
    normalised: bool  # whether the routing weights are rescaled to sum to 1
    shared_intermediate: int = 0  # the width of an expert that every token goes through
    shared_gate: bool = False  # whether a sigmoid gate scales that expert
    sigmoid_routing: SigmoidRouting | None = None  # in place of a softmax
    interleaved: bool = False  # stored as gpt-oss does: gate and up in turns, with biases


@dataclass(frozen=True)
class RecurrenceSpec:
    """The shape of a hybrid model's recurrent layers."""

    layers: frozenset[int]  # which have a Gated DeltaNet in place of attention
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int  # the kernel size of the causal convolution

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The convolution's channels: queries, keys and values."""
        return 2 * self.key_width + self.value_width

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's state in one layer."""
        return 4 * ((self.conv_width - 1) * self.channels + self.key_dim * self.value_width)


@dataclass(frozen=True)
class LatentSpec:
    """The shape of multi-head latent attention, which caches one short vector for all the heads.

    The model then has one KV head, and `head_dim` is half of that vector.
    """

    query_rank: int | None  # None where queries come straight from the hidden state
    kv_rank: int
    plain_dim: int  # of a head's query and key, the channels without RoPE
    rope_dim: int
    value_dim: int
    rope_interleaved: bool  # whether the checkpoint stores each pair of channels side by side

    def parameters(self, hidden: int, heads: int) -> int:
        """Counts one layer's attention weights."""
        queries = heads * (self.plain_dim + self.rope_dim)
        queries = (hidden + queries) * self.query_rank if self.query_rank else hidden * queries
        expansion = self.kv_rank * heads * (self.plain_dim + self.value_dim)
        return (
            queries + expansion + hidden * (self.kv_rank + self.rope_dim + heads * self.value_dim)
        )


@dataclass(frozen=True)
class VisionSpec:
    """The vision encoder's shape. It takes square tiles: one for a frame, several for an image."""

    side: int  # of a tile, in pixels
    tokens: int  # the visual tokens that one tile becomes
    placeholder: int  # the token that stands for a tile in the text
    longest_side: int  # in pixels, to which an image is resized
    frames_per_s: float
    most_frames: int
    parameters: int


@dataclass(frozen=True)
class WeightFormat:
    """How a quantised checkpoint stores a projection. It may leave some projections unquantised."""

    # The names and packing of the tensors; `weights/formats.py` has a reader for each.
    layout: Literal["scaled", "packed", "awq", "gptq", "gptq_v2", "nvfp4", "mxfp4"]
    element: Literal["int4", "fp4", "int8", "fp8"]
    group_size: int | None = None  # the inputs that share a scale; None for all of them
    block_outputs: int = 1  # the outputs that share a scale
    has_zeros: bool = False
    # Whether attention is left unquantised. Only sizing uses it: a reader looks at each tensor.
    plain_attention: bool = False

    def bytes_each(self, inputs: int) -> float:
        """Returns what one weight takes in memory, in a matrix with so many inputs."""
        scale_bytes = 1 if self.layout == "nvfp4" else 4 if self.element == "fp8" else 2
        group_size = math.gcd(self.group_size or inputs, inputs)
        return int(self.element[-1]) / 8 + (scale_bytes + self.has_zeros) / group_size


@dataclass(frozen=True)
class ModelSpec:
    """A model's architecture and sizes. `attention` gives a layer's RoPE and window."""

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
    rope_scaling: RopeScaling | None
    tied_embeddings: bool
    head_norms: bool = False  # QK-norm, applied before RoPE
    window: int | None = None  # set only if every layer has it, so that older blocks can be freed
    experts: ExpertSpec | None = None
    recurrence: RecurrenceSpec | None = None
    vision: VisionSpec | None = None
    unrotated_dim: int = 0  # channels of a head that RoPE leaves alone
    gated_attention: bool = False
    zero_centred_norms: bool = False  # whether an RMSNorm multiplies by 1 + its weight
    layer_attention: tuple[AttentionSpec, ...] = ()  # for every layer, if they are not all alike
    activation: Activation = "silu"
    post_norms: bool = False  # whether attention's and the MLP's outputs are normalised too
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # multiplies attention scores, on top of 1 / sqrt(head_dim)
    logit_scale: float = 1.0
    weight_format: WeightFormat | None = None  # None for unquantised weights
    latent: LatentSpec | None = None
    kv_replicas: int = 1  # in a rank's shape, how many neighbouring ranks hold the same KV heads

    def attention(self, layer: int) -> AttentionSpec:
        if self.layer_attention:
            return self.layer_attention[layer]
        return AttentionSpec(self.rope_theta, self.rope_scaling, self.window)

    def is_recurrent(self, layer: int) -> bool:
        return self.recurrence is not None and layer in self.recurrence.layers

    def attending(self, layers: range) -> list[int]:
        """Returns those of the layers that have attention, and so a KV cache."""
        return [layer for layer in layers if not self.is_recurrent(layer)]

    def planes_below(self, layer: int) -> int:
        """Counts the attention layers below this one. The cache has a plane of pages for each."""
        return len(self.attending(range(layer))) if self.recurrence else layer

    @property
    def planes(self) -> int:
        """The number of attention layers."""
        return self.planes_below(self.layers)

    def state_bytes(self, below: int) -> int:
        """Returns the size of one sequence's state in the recurrent layers below this one."""
        per_layer = self.recurrence.state_bytes if self.recurrence else 0
        return per_layer * (below - self.planes_below(below))

    @property
    def kv_width(self) -> int:
        """The elements cached for one token in one layer."""
        return 2 * self.kv_heads * self.head_dim

    @property
    def token_width(self) -> int:
        """The elements cached for one token in all the layers."""
        return self.planes * self.kv_width

    @property
    def layer_parameters(self) -> int:
        """The number of weights in all the layers' matmuls."""
        by_head = (2 + self.gated_attention) * self.heads * self.head_dim
        attention = self.hidden * (by_head + self.kv_width)
        if self.latent:
            attention = self.latent.parameters(self.hidden, self.heads)
        outputs = self.layers * 3 * self.intermediate
        if recurrence := self.recurrence:
            width = recurrence.channels + 2 * recurrence.value_width + 2 * recurrence.value_heads
            outputs += len(recurrence.layers) * width
        if experts := self.experts:
            shared = 3 * experts.shared_intermediate + experts.shared_gate
            outputs += len(experts.layers) * (experts.count + shared - 3 * self.intermediate)
        return self.planes * attention + self.hidden * outputs + self.expert_parameters

    @property
    def expert_parameters(self) -> int:
        """The number of weights in all the routed experts."""
        moe = self.experts
        return len(moe.layers) * moe.count * 3 * self.hidden * moe.intermediate if moe else 0

    def stored_bytes(self, number_bytes: int) -> tuple[int, int]:
        """Returns the size in memory of the routed experts, and of the layers' other weights."""
        experts, others = self.expert_parameters, self.layer_parameters - self.expert_parameters
        if (stored := self.weight_format) is None:
            return experts * number_bytes, others * number_bytes
        inner = self.experts.intermediate if self.experts else self.hidden
        in_experts = (2 * stored.bytes_each(self.hidden) + stored.bytes_each(inner)) / 3
        packed = others
        if stored.plain_attention:  # beside routed experts, the MLPs are often left out with it
            packed = 0 if self.experts else self.layers * 3 * self.hidden * self.intermediate
        in_others = packed * stored.bytes_each(self.hidden) + (others - packed) * number_bytes
        return round(experts * in_experts), round(in_others)

    @property
    def active_parameters(self) -> int:
        """The number of the layers' weights that one token is multiplied by."""
        moe = self.experts
        idle = self.expert_parameters * (moe.count - moe.chosen) // moe.count if moe else 0
        return self.layer_parameters - idle

    @property
    def attention_parity_tokens(self) -> float:
        """The prompt length at which attention takes as many FLOPs as the matmuls."""
        return self.active_parameters / (self.planes * self.heads * self.head_dim)
