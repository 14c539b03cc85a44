from shoal.proto import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Trace(_message.Message):
    __slots__ = ("request_id", "context")
    class ContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    context: _containers.ScalarMap[str, str]
    def __init__(self, request_id: _Optional[str] = ..., context: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ResponseKey(_message.Message):
    __slots__ = ("tenant", "id")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    id: str
    def __init__(self, tenant: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class StoredResponse(_message.Message):
    __slots__ = ("key", "conversation", "response")
    KEY_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    key: ResponseKey
    conversation: bytes
    response: bytes
    def __init__(self, key: _Optional[_Union[ResponseKey, _Mapping]] = ..., conversation: _Optional[bytes] = ..., response: _Optional[bytes] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("name", "address")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    name: str
    address: str
    def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("peer", "role", "traits", "recipes", "capacity_tokens", "max_batch")
    class TraitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PEER_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TRAITS_FIELD_NUMBER: _ClassVar[int]
    RECIPES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    peer: Peer
    role: str
    traits: _containers.ScalarMap[str, str]
    recipes: _containers.RepeatedScalarFieldContainer[str]
    capacity_tokens: int
    max_batch: int
    def __init__(self, peer: _Optional[_Union[Peer, _Mapping]] = ..., role: _Optional[str] = ..., traits: _Optional[_Mapping[str, str]] = ..., recipes: _Optional[_Iterable[str]] = ..., capacity_tokens: _Optional[int] = ..., max_batch: _Optional[int] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("request", "tokens", "work_s", "size")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    WORK_S_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    request: str
    tokens: int
    work_s: float
    size: int
    def __init__(self, request: _Optional[str] = ..., tokens: _Optional[int] = ..., work_s: _Optional[float] = ..., size: _Optional[int] = ...) -> None: ...

class Speed(_message.Message):
    __slots__ = ("row_s", "pair_s")
    ROW_S_FIELD_NUMBER: _ClassVar[int]
    PAIR_S_FIELD_NUMBER: _ClassVar[int]
    row_s: float
    pair_s: float
    def __init__(self, row_s: _Optional[float] = ..., pair_s: _Optional[float] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("member", "speeds", "shares", "links", "draining", "stored", "removed", "steps", "audits", "drafted_tokens", "accepted_tokens")
    class SpeedsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Speed
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Speed, _Mapping]] = ...) -> None: ...
    class LinksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: LinkStatus
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[LinkStatus, _Mapping]] = ...) -> None: ...
    class StepsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tally
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tally, _Mapping]] = ...) -> None: ...
    class AuditsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: AuditCounts
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[AuditCounts, _Mapping]] = ...) -> None: ...
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    SPEEDS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    AUDITS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    member: Member
    speeds: _containers.MessageMap[str, Speed]
    shares: _containers.RepeatedCompositeFieldContainer[Share]
    links: _containers.MessageMap[str, LinkStatus]
    draining: bool
    stored: _containers.RepeatedCompositeFieldContainer[BlockKey]
    removed: _containers.RepeatedCompositeFieldContainer[BlockKey]
    steps: _containers.MessageMap[str, Tally]
    audits: _containers.MessageMap[str, AuditCounts]
    drafted_tokens: int
    accepted_tokens: int
    def __init__(self, member: _Optional[_Union[Member, _Mapping]] = ..., speeds: _Optional[_Mapping[str, Speed]] = ..., shares: _Optional[_Iterable[_Union[Share, _Mapping]]] = ..., links: _Optional[_Mapping[str, LinkStatus]] = ..., draining: bool = ..., stored: _Optional[_Iterable[_Union[BlockKey, _Mapping]]] = ..., removed: _Optional[_Iterable[_Union[BlockKey, _Mapping]]] = ..., steps: _Optional[_Mapping[str, Tally]] = ..., audits: _Optional[_Mapping[str, AuditCounts]] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ...) -> None: ...

class AuditCounts(_message.Message):
    __slots__ = ("answers", "flipped_answers", "sure_tokens", "flipped_tokens")
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    FLIPPED_ANSWERS_FIELD_NUMBER: _ClassVar[int]
    SURE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FLIPPED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    answers: int
    flipped_answers: int
    sure_tokens: int
    flipped_tokens: int
    def __init__(self, answers: _Optional[int] = ..., flipped_answers: _Optional[int] = ..., sure_tokens: _Optional[int] = ..., flipped_tokens: _Optional[int] = ...) -> None: ...

class BlockKey(_message.Message):
    __slots__ = ("form", "digest")
    FORM_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    form: str
    digest: bytes
    def __init__(self, form: _Optional[str] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Roster(_message.Message):
    __slots__ = ("prefills", "resend")
    PREFILLS_FIELD_NUMBER: _ClassVar[int]
    RESEND_FIELD_NUMBER: _ClassVar[int]
    prefills: _containers.RepeatedCompositeFieldContainer[Peer]
    resend: bool
    def __init__(self, prefills: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., resend: bool = ...) -> None: ...

class PlacementRequest(_message.Message):
    __slots__ = ("tenant", "prompt_tokens", "answer_tokens", "recipes", "landmarks", "timeout_s", "retry", "insist", "suspect", "avoid", "answered_tokens", "local", "tier", "trace", "batch", "has_images", "max_tokens", "sibling_tokens", "fingerprint")
    class LandmarksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ANSWER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RECIPES_FIELD_NUMBER: _ClassVar[int]
    LANDMARKS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    INSIST_FIELD_NUMBER: _ClassVar[int]
    SUSPECT_FIELD_NUMBER: _ClassVar[int]
    AVOID_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    HAS_IMAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SIBLING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    prompt_tokens: int
    answer_tokens: int
    recipes: _containers.RepeatedScalarFieldContainer[str]
    landmarks: _containers.ScalarMap[int, bytes]
    timeout_s: float
    retry: bool
    insist: bool
    suspect: bool
    avoid: _containers.RepeatedScalarFieldContainer[str]
    answered_tokens: int
    local: bool
    tier: str
    trace: Trace
    batch: str
    has_images: bool
    max_tokens: int
    sibling_tokens: int
    fingerprint: bytes
    def __init__(self, tenant: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., answer_tokens: _Optional[int] = ..., recipes: _Optional[_Iterable[str]] = ..., landmarks: _Optional[_Mapping[int, bytes]] = ..., timeout_s: _Optional[float] = ..., retry: bool = ..., insist: bool = ..., suspect: bool = ..., avoid: _Optional[_Iterable[str]] = ..., answered_tokens: _Optional[int] = ..., local: bool = ..., tier: _Optional[str] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., batch: _Optional[str] = ..., has_images: bool = ..., max_tokens: _Optional[int] = ..., sibling_tokens: _Optional[int] = ..., fingerprint: _Optional[bytes] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("recipe", "decode", "decode_share", "prefill", "prefill_share", "indexed_tokens", "note")
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    DECODE_SHARE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SHARE_FIELD_NUMBER: _ClassVar[int]
    INDEXED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    recipe: str
    decode: Peer
    decode_share: Share
    prefill: Peer
    prefill_share: Share
    indexed_tokens: int
    note: str
    def __init__(self, recipe: _Optional[str] = ..., decode: _Optional[_Union[Peer, _Mapping]] = ..., decode_share: _Optional[_Union[Share, _Mapping]] = ..., prefill: _Optional[_Union[Peer, _Mapping]] = ..., prefill_share: _Optional[_Union[Share, _Mapping]] = ..., indexed_tokens: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("sums",)
    SUMS_FIELD_NUMBER: _ClassVar[int]
    sums: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, sums: _Optional[_Iterable[float]] = ...) -> None: ...

class StepCost(_message.Message):
    __slots__ = ("fixed_s", "row_s", "pair_s", "stream_s", "context_s")
    FIXED_S_FIELD_NUMBER: _ClassVar[int]
    ROW_S_FIELD_NUMBER: _ClassVar[int]
    PAIR_S_FIELD_NUMBER: _ClassVar[int]
    STREAM_S_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_S_FIELD_NUMBER: _ClassVar[int]
    fixed_s: float
    row_s: float
    pair_s: float
    stream_s: float
    context_s: float
    def __init__(self, fixed_s: _Optional[float] = ..., row_s: _Optional[float] = ..., pair_s: _Optional[float] = ..., stream_s: _Optional[float] = ..., context_s: _Optional[float] = ...) -> None: ...

class TrafficRequest(_message.Message):
    __slots__ = ("seconds",)
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    def __init__(self, seconds: _Optional[float] = ...) -> None: ...

class Visit(_message.Message):
    __slots__ = ("at_s", "recipe", "prompt_tokens", "cached_tokens", "output_tokens", "waiting")
    AT_S_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    at_s: float
    recipe: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    waiting: bool
    def __init__(self, at_s: _Optional[float] = ..., recipe: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., waiting: bool = ...) -> None: ...

class TrafficReport(_message.Message):
    __slots__ = ("visits", "watched_s", "step_costs", "decode_tokens", "usual_tokens")
    class StepCostsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: StepCost
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StepCost, _Mapping]] = ...) -> None: ...
    VISITS_FIELD_NUMBER: _ClassVar[int]
    WATCHED_S_FIELD_NUMBER: _ClassVar[int]
    STEP_COSTS_FIELD_NUMBER: _ClassVar[int]
    DECODE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    USUAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    visits: _containers.RepeatedCompositeFieldContainer[Visit]
    watched_s: float
    step_costs: _containers.MessageMap[str, StepCost]
    decode_tokens: int
    usual_tokens: int
    def __init__(self, visits: _Optional[_Iterable[_Union[Visit, _Mapping]]] = ..., watched_s: _Optional[float] = ..., step_costs: _Optional[_Mapping[str, StepCost]] = ..., decode_tokens: _Optional[int] = ..., usual_tokens: _Optional[int] = ...) -> None: ...

class ClusterStatus(_message.Message):
    __slots__ = ("workers", "links", "scheduler", "usage", "recent_usage", "step_costs", "audit")
    class UsageEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class RecentUsageEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class StepCostsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: StepCost
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StepCost, _Mapping]] = ...) -> None: ...
    class AuditEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: RecipeAudit
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[RecipeAudit, _Mapping]] = ...) -> None: ...
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULER_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    RECENT_USAGE_FIELD_NUMBER: _ClassVar[int]
    STEP_COSTS_FIELD_NUMBER: _ClassVar[int]
    AUDIT_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    links: _containers.RepeatedCompositeFieldContainer[LinkStatus]
    scheduler: SchedulerStatus
    usage: _containers.ScalarMap[str, float]
    recent_usage: _containers.ScalarMap[str, float]
    step_costs: _containers.MessageMap[str, StepCost]
    audit: _containers.MessageMap[str, RecipeAudit]
    def __init__(self, workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., links: _Optional[_Iterable[_Union[LinkStatus, _Mapping]]] = ..., scheduler: _Optional[_Union[SchedulerStatus, _Mapping]] = ..., usage: _Optional[_Mapping[str, float]] = ..., recent_usage: _Optional[_Mapping[str, float]] = ..., step_costs: _Optional[_Mapping[str, StepCost]] = ..., audit: _Optional[_Mapping[str, RecipeAudit]] = ...) -> None: ...

class RecipeAudit(_message.Message):
    __slots__ = ("answers", "flipped_answers", "sure_tokens", "flipped_tokens", "lower_bound", "budget", "note")
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    FLIPPED_ANSWERS_FIELD_NUMBER: _ClassVar[int]
    SURE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FLIPPED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    answers: int
    flipped_answers: int
    sure_tokens: int
    flipped_tokens: int
    lower_bound: float
    budget: float
    note: str
    def __init__(self, answers: _Optional[int] = ..., flipped_answers: _Optional[int] = ..., sure_tokens: _Optional[int] = ..., flipped_tokens: _Optional[int] = ..., lower_bound: _Optional[float] = ..., budget: _Optional[float] = ..., note: _Optional[str] = ...) -> None: ...

class SchedulerStatus(_message.Message):
    __slots__ = ("pid", "waiting_requests", "index", "index_problem", "waiting_for")
    class WaitingForEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PID_FIELD_NUMBER: _ClassVar[int]
    WAITING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    INDEX_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    pid: int
    waiting_requests: int
    index: str
    index_problem: str
    waiting_for: _containers.ScalarMap[str, int]
    def __init__(self, pid: _Optional[int] = ..., waiting_requests: _Optional[int] = ..., index: _Optional[str] = ..., index_problem: _Optional[str] = ..., waiting_for: _Optional[_Mapping[str, int]] = ...) -> None: ...

class LinkStatus(_message.Message):
    __slots__ = ("prefill", "decode", "transport", "bytes_per_s", "handoff_from_tokens", "note")
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FROM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    prefill: str
    decode: str
    transport: str
    bytes_per_s: float
    handoff_from_tokens: int
    note: str
    def __init__(self, prefill: _Optional[str] = ..., decode: _Optional[str] = ..., transport: _Optional[str] = ..., bytes_per_s: _Optional[float] = ..., handoff_from_tokens: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("role", "address", "pid", "device", "dtype", "threads", "total_blocks", "pinned_blocks", "running_requests", "waiting_requests", "responding", "draining", "shallow_blocks", "deep_blocks", "cached_bytes", "host_cached_bytes", "cache_bytes", "borrowed_threads", "follower_pids", "disk_cached_bytes")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PINNED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    WAITING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    RESPONDING_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    SHALLOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DEEP_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BORROWED_THREADS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWER_PIDS_FIELD_NUMBER: _ClassVar[int]
    DISK_CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    role: str
    address: str
    pid: int
    device: str
    dtype: str
    threads: int
    total_blocks: int
    pinned_blocks: int
    running_requests: int
    waiting_requests: int
    responding: bool
    draining: bool
    shallow_blocks: int
    deep_blocks: int
    cached_bytes: float
    host_cached_bytes: float
    cache_bytes: float
    borrowed_threads: int
    follower_pids: _containers.RepeatedScalarFieldContainer[int]
    disk_cached_bytes: float
    def __init__(self, role: _Optional[str] = ..., address: _Optional[str] = ..., pid: _Optional[int] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., threads: _Optional[int] = ..., total_blocks: _Optional[int] = ..., pinned_blocks: _Optional[int] = ..., running_requests: _Optional[int] = ..., waiting_requests: _Optional[int] = ..., responding: bool = ..., draining: bool = ..., shallow_blocks: _Optional[int] = ..., deep_blocks: _Optional[int] = ..., cached_bytes: _Optional[float] = ..., host_cached_bytes: _Optional[float] = ..., cache_bytes: _Optional[float] = ..., borrowed_threads: _Optional[int] = ..., follower_pids: _Optional[_Iterable[int]] = ..., disk_cached_bytes: _Optional[float] = ...) -> None: ...

class Scope(_message.Message):
    __slots__ = ("root", "owner", "cap_bytes", "adapter")
    ROOT_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    CAP_BYTES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    root: bytes
    owner: str
    cap_bytes: int
    adapter: int
    def __init__(self, root: _Optional[bytes] = ..., owner: _Optional[str] = ..., cap_bytes: _Optional[int] = ..., adapter: _Optional[int] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("worker", "tokens", "recipe", "scope", "deep_tokens", "share", "trial_blocks", "renew", "trace", "keep", "tiles")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    DEEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    TRIAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    worker: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    recipe: str
    scope: Scope
    deep_tokens: int
    share: Share
    trial_blocks: int
    renew: bool
    trace: Trace
    keep: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenSpan]
    tiles: _containers.RepeatedCompositeFieldContainer[Tile]
    def __init__(self, worker: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., recipe: _Optional[str] = ..., scope: _Optional[_Union[Scope, _Mapping]] = ..., deep_tokens: _Optional[int] = ..., share: _Optional[_Union[Share, _Mapping]] = ..., trial_blocks: _Optional[int] = ..., renew: bool = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., keep: _Optional[_Iterable[_Union[_inference_pb2.TokenSpan, _Mapping]]] = ..., tiles: _Optional[_Iterable[_Union[Tile, _Mapping]]] = ...) -> None: ...

class Tile(_message.Message):
    __slots__ = ("pixels", "starts")
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    pixels: bytes
    starts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, pixels: _Optional[bytes] = ..., starts: _Optional[_Iterable[int]] = ...) -> None: ...

class Extent(_message.Message):
    __slots__ = ("indexes", "blocks", "first_layer", "form", "lacks_upper")
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    LACKS_UPPER_FIELD_NUMBER: _ClassVar[int]
    indexes: _containers.RepeatedScalarFieldContainer[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    first_layer: int
    form: str
    lacks_upper: bool
    def __init__(self, indexes: _Optional[_Iterable[int]] = ..., blocks: _Optional[_Iterable[int]] = ..., first_layer: _Optional[int] = ..., form: _Optional[str] = ..., lacks_upper: bool = ...) -> None: ...

class Announcement(_message.Message):
    __slots__ = ("extents", "summary", "pool_blocks", "filled", "state_blocks")
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    POOL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FILLED_FIELD_NUMBER: _ClassVar[int]
    STATE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    extents: _containers.RepeatedCompositeFieldContainer[Extent]
    summary: _inference_pb2.Report
    pool_blocks: int
    filled: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenSpan]
    state_blocks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, extents: _Optional[_Iterable[_Union[Extent, _Mapping]]] = ..., summary: _Optional[_Union[_inference_pb2.Report, _Mapping]] = ..., pool_blocks: _Optional[int] = ..., filled: _Optional[_Iterable[_Union[_inference_pb2.TokenSpan, _Mapping]]] = ..., state_blocks: _Optional[_Iterable[int]] = ...) -> None: ...

class PoolDescription(_message.Message):
    __slots__ = ("pages", "page_bytes", "nixl", "followers")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    NIXL_FIELD_NUMBER: _ClassVar[int]
    FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    pages: int
    page_bytes: int
    nixl: NixlPool
    followers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, pages: _Optional[int] = ..., page_bytes: _Optional[int] = ..., nixl: _Optional[_Union[NixlPool, _Mapping]] = ..., followers: _Optional[_Iterable[str]] = ...) -> None: ...

class NixlPool(_message.Message):
    __slots__ = ("agent", "base", "memory", "device")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    agent: bytes
    base: int
    memory: str
    device: int
    def __init__(self, agent: _Optional[bytes] = ..., base: _Optional[int] = ..., memory: _Optional[str] = ..., device: _Optional[int] = ...) -> None: ...

class PageList(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, pages: _Optional[_Iterable[int]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("data", "crc32")
    DATA_FIELD_NUMBER: _ClassVar[int]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    crc32: int
    def __init__(self, data: _Optional[bytes] = ..., crc32: _Optional[int] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, items: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("attempt", "start", "timeout_s")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    start: DecodeRequest
    timeout_s: float
    def __init__(self, attempt: _Optional[int] = ..., start: _Optional[_Union[DecodeRequest, _Mapping]] = ..., timeout_s: _Optional[float] = ...) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ("tokens", "answer", "max_tokens", "answer_tokens", "temperature", "top_p", "seed", "end_tokens", "scope", "deep_tokens", "priority", "tbt_target_s", "placement", "preempted", "trace", "top_k", "min_p", "penalties", "logprobs", "prompt_logprobs", "grammar", "keep", "deterministic", "tiles")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ANSWER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    DEEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TBT_TARGET_S_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    PREEMPTED_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    PENALTIES_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    answer: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    answer_tokens: int
    temperature: float
    top_p: float
    seed: int
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    scope: Scope
    deep_tokens: int
    priority: int
    tbt_target_s: float
    placement: Placement
    preempted: bool
    trace: Trace
    top_k: int
    min_p: float
    penalties: Penalties
    logprobs: int
    prompt_logprobs: int
    grammar: Grammar
    keep: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenSpan]
    deterministic: bool
    tiles: _containers.RepeatedCompositeFieldContainer[Tile]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., answer: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., answer_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., end_tokens: _Optional[_Iterable[int]] = ..., scope: _Optional[_Union[Scope, _Mapping]] = ..., deep_tokens: _Optional[int] = ..., priority: _Optional[int] = ..., tbt_target_s: _Optional[float] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ..., preempted: bool = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., penalties: _Optional[_Union[Penalties, _Mapping]] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., grammar: _Optional[_Union[Grammar, _Mapping]] = ..., keep: _Optional[_Iterable[_Union[_inference_pb2.TokenSpan, _Mapping]]] = ..., deterministic: bool = ..., tiles: _Optional[_Iterable[_Union[Tile, _Mapping]]] = ...) -> None: ...

class Penalties(_message.Message):
    __slots__ = ("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "min_tokens", "allowed_token_ids", "bad_words")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    min_tokens: int
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    bad_words: _containers.RepeatedCompositeFieldContainer[BadWord]
    def __init__(self, presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_tokens: _Optional[int] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., bad_words: _Optional[_Iterable[_Union[BadWord, _Mapping]]] = ...) -> None: ...

class BadWord(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("lark", "field")
    LARK_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    lark: str
    field: str
    def __init__(self, lark: _Optional[str] = ..., field: _Optional[str] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "finish_reason", "report", "setback", "logprobs", "prompt_logprobs", "attempt", "refusal", "mended_tokens")
    ID_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    SETBACK_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    MENDED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: int
    finish_reason: str
    report: _inference_pb2.Report
    setback: Setback
    logprobs: _inference_pb2.TokenLogprobs
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenLogprobs]
    attempt: int
    refusal: str
    mended_tokens: int
    def __init__(self, id: _Optional[int] = ..., finish_reason: _Optional[str] = ..., report: _Optional[_Union[_inference_pb2.Report, _Mapping]] = ..., setback: _Optional[_Union[Setback, _Mapping]] = ..., logprobs: _Optional[_Union[_inference_pb2.TokenLogprobs, _Mapping]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[_inference_pb2.TokenLogprobs, _Mapping]]] = ..., attempt: _Optional[int] = ..., refusal: _Optional[str] = ..., mended_tokens: _Optional[int] = ...) -> None: ...

class Setback(_message.Message):
    __slots__ = ("failed_worker", "reason")
    FAILED_WORKER_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    failed_worker: str
    reason: str
    def __init__(self, failed_worker: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class ReceiverOrder(_message.Message):
    __slots__ = ("receiver", "address", "transport")
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    receiver: str
    address: str
    transport: str
    def __init__(self, receiver: _Optional[str] = ..., address: _Optional[str] = ..., transport: _Optional[str] = ...) -> None: ...

class Reading(_message.Message):
    __slots__ = ("receiver", "remote", "local", "arrivals")
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    ARRIVALS_FIELD_NUMBER: _ClassVar[int]
    receiver: str
    remote: _containers.RepeatedScalarFieldContainer[int]
    local: _containers.RepeatedScalarFieldContainer[int]
    arrivals: _containers.RepeatedCompositeFieldContainer[Arrival]
    def __init__(self, receiver: _Optional[str] = ..., remote: _Optional[_Iterable[int]] = ..., local: _Optional[_Iterable[int]] = ..., arrivals: _Optional[_Iterable[_Union[Arrival, _Mapping]]] = ...) -> None: ...

class Arrival(_message.Message):
    __slots__ = ("pages", "blocks", "sent", "is_int8")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    IS_INT8_FIELD_NUMBER: _ClassVar[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    blocks: int
    sent: int
    is_int8: bool
    def __init__(self, pages: _Optional[_Iterable[int]] = ..., blocks: _Optional[int] = ..., sent: _Optional[int] = ..., is_int8: bool = ...) -> None: ...

class PrefillStep(_message.Message):
    __slots__ = ("jobs", "new", "action", "rows")
    class NewEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: PrefillJob
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[PrefillJob, _Mapping]] = ...) -> None: ...
    JOBS_FIELD_NUMBER: _ClassVar[int]
    NEW_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedScalarFieldContainer[int]
    new: _containers.MessageMap[int, PrefillJob]
    action: str
    rows: _containers.RepeatedCompositeFieldContainer[PrefillRows]
    def __init__(self, jobs: _Optional[_Iterable[int]] = ..., new: _Optional[_Mapping[int, PrefillJob]] = ..., action: _Optional[str] = ..., rows: _Optional[_Iterable[_Union[PrefillRows, _Mapping]]] = ...) -> None: ...

class PrefillRows(_message.Message):
    __slots__ = ("job", "lower", "upper")
    JOB_FIELD_NUMBER: _ClassVar[int]
    LOWER_FIELD_NUMBER: _ClassVar[int]
    UPPER_FIELD_NUMBER: _ClassVar[int]
    job: int
    lower: _inference_pb2.TokenSpan
    upper: _inference_pb2.TokenSpan
    def __init__(self, job: _Optional[int] = ..., lower: _Optional[_Union[_inference_pb2.TokenSpan, _Mapping]] = ..., upper: _Optional[_Union[_inference_pb2.TokenSpan, _Mapping]] = ...) -> None: ...

class PrefillJob(_message.Message):
    __slots__ = ("tokens", "blocks", "recipe", "keep", "digests", "owner", "deep_tokens", "only_deepens", "tiles", "adapter")
    class TilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    DEEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ONLY_DEEPENS_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    recipe: int
    keep: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenSpan]
    digests: _containers.RepeatedScalarFieldContainer[bytes]
    owner: Scope
    deep_tokens: int
    only_deepens: bool
    tiles: _containers.ScalarMap[int, bytes]
    adapter: int
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., blocks: _Optional[_Iterable[int]] = ..., recipe: _Optional[int] = ..., keep: _Optional[_Iterable[_Union[_inference_pb2.TokenSpan, _Mapping]]] = ..., digests: _Optional[_Iterable[bytes]] = ..., owner: _Optional[_Union[Scope, _Mapping]] = ..., deep_tokens: _Optional[int] = ..., only_deepens: bool = ..., tiles: _Optional[_Mapping[int, bytes]] = ..., adapter: _Optional[int] = ...) -> None: ...

class SequenceChunk(_message.Message):
    __slots__ = ("tokens", "start", "blocks", "bands", "checked_rows", "adapter")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BANDS_FIELD_NUMBER: _ClassVar[int]
    CHECKED_ROWS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    start: int
    blocks: _containers.RepeatedScalarFieldContainer[int]
    bands: _containers.RepeatedCompositeFieldContainer[Band]
    checked_rows: int
    adapter: int
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., start: _Optional[int] = ..., blocks: _Optional[_Iterable[int]] = ..., bands: _Optional[_Iterable[_Union[Band, _Mapping]]] = ..., checked_rows: _Optional[int] = ..., adapter: _Optional[int] = ...) -> None: ...

class Repair(_message.Message):
    __slots__ = ("split", "positions", "blocks", "copies")
    class CopiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    split: int
    positions: _containers.RepeatedScalarFieldContainer[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    copies: _containers.ScalarMap[int, int]
    def __init__(self, split: _Optional[int] = ..., positions: _Optional[_Iterable[int]] = ..., blocks: _Optional[_Iterable[int]] = ..., copies: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Band(_message.Message):
    __slots__ = ("start", "stop", "blocks", "dropped", "first")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    blocks: _containers.RepeatedScalarFieldContainer[int]
    dropped: int
    first: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., blocks: _Optional[_Iterable[int]] = ..., dropped: _Optional[int] = ..., first: _Optional[int] = ...) -> None: ...

class DecodeStep(_message.Message):
    __slots__ = ("chunks", "cache_only", "repairs", "record", "replay")
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    CACHE_ONLY_FIELD_NUMBER: _ClassVar[int]
    REPAIRS_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[SequenceChunk]
    cache_only: bool
    repairs: _containers.RepeatedCompositeFieldContainer[Repair]
    record: bool
    replay: Replay
    def __init__(self, chunks: _Optional[_Iterable[_Union[SequenceChunk, _Mapping]]] = ..., cache_only: bool = ..., repairs: _Optional[_Iterable[_Union[Repair, _Mapping]]] = ..., record: bool = ..., replay: _Optional[_Union[Replay, _Mapping]] = ...) -> None: ...

class Replay(_message.Message):
    __slots__ = ("graph", "words", "checked_rows", "keys")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    CHECKED_ROWS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    graph: int
    words: int
    checked_rows: int
    keys: int
    def __init__(self, graph: _Optional[int] = ..., words: _Optional[int] = ..., checked_rows: _Optional[int] = ..., keys: _Optional[int] = ...) -> None: ...
