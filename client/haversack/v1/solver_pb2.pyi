from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Method(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METHOD_UNSPECIFIED: _ClassVar[Method]
    METHOD_AUTO: _ClassVar[Method]
    METHOD_HIRSCHBERG: _ClassVar[Method]
METHOD_UNSPECIFIED: Method
METHOD_AUTO: Method
METHOD_HIRSCHBERG: Method

class Number(_message.Message):
    __slots__ = ("integer", "real")
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    integer: int
    real: float
    def __init__(self, integer: _Optional[int] = ..., real: _Optional[float] = ...) -> None: ...

class Numbers(_message.Message):
    __slots__ = ("integers", "reals")
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    REALS_FIELD_NUMBER: _ClassVar[int]
    integers: _containers.RepeatedScalarFieldContainer[int]
    reals: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, integers: _Optional[_Iterable[int]] = ..., reals: _Optional[_Iterable[float]] = ...) -> None: ...

class SolveRequest(_message.Message):
    __slots__ = ("memory", "runtime", "budget", "method", "effort", "scale", "required_revision")
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    EFFORT_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_REVISION_FIELD_NUMBER: _ClassVar[int]
    memory: Numbers
    runtime: Numbers
    budget: Number
    method: Method
    effort: int
    scale: int
    required_revision: int
    def __init__(self, memory: _Optional[_Union[Numbers, _Mapping]] = ..., runtime: _Optional[_Union[Numbers, _Mapping]] = ..., budget: _Optional[_Union[Number, _Mapping]] = ..., method: _Optional[_Union[Method, str]] = ..., effort: _Optional[int] = ..., scale: _Optional[int] = ..., required_revision: _Optional[int] = ...) -> None: ...

class SolveResponse(_message.Message):
    __slots__ = ("saved", "memory_used", "runtime_saved", "optimal", "upper_bound", "stats", "revision")
    SAVED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_SAVED_FIELD_NUMBER: _ClassVar[int]
    OPTIMAL_FIELD_NUMBER: _ClassVar[int]
    UPPER_BOUND_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    saved: _containers.RepeatedScalarFieldContainer[int]
    memory_used: Number
    runtime_saved: Number
    optimal: bool
    upper_bound: Number
    stats: Stats
    revision: int
    def __init__(self, saved: _Optional[_Iterable[int]] = ..., memory_used: _Optional[_Union[Number, _Mapping]] = ..., runtime_saved: _Optional[_Union[Number, _Mapping]] = ..., optimal: bool = ..., upper_bound: _Optional[_Union[Number, _Mapping]] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., revision: _Optional[int] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("forward_operations", "flops", "moved_bytes", "scratch_bytes", "sizes", "producers", "readers", "read_tensors", "outputs", "must_save", "never_save", "fused", "costs", "save_costs", "fused_differently", "in_place", "corrections", "host_bytes", "transfer_costs", "stage_starts", "stage_costs")
    FORWARD_OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SCRATCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PRODUCERS_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    READ_TENSORS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MUST_SAVE_FIELD_NUMBER: _ClassVar[int]
    NEVER_SAVE_FIELD_NUMBER: _ClassVar[int]
    FUSED_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    SAVE_COSTS_FIELD_NUMBER: _ClassVar[int]
    FUSED_DIFFERENTLY_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    CORRECTIONS_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_COSTS_FIELD_NUMBER: _ClassVar[int]
    STAGE_STARTS_FIELD_NUMBER: _ClassVar[int]
    STAGE_COSTS_FIELD_NUMBER: _ClassVar[int]
    forward_operations: int
    flops: _containers.RepeatedScalarFieldContainer[int]
    moved_bytes: _containers.RepeatedScalarFieldContainer[int]
    scratch_bytes: _containers.RepeatedScalarFieldContainer[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    producers: _containers.RepeatedScalarFieldContainer[int]
    readers: _containers.RepeatedScalarFieldContainer[int]
    read_tensors: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedScalarFieldContainer[int]
    must_save: _containers.RepeatedScalarFieldContainer[int]
    never_save: _containers.RepeatedScalarFieldContainer[int]
    fused: _containers.RepeatedScalarFieldContainer[int]
    costs: _containers.RepeatedScalarFieldContainer[int]
    save_costs: _containers.RepeatedScalarFieldContainer[int]
    fused_differently: _containers.RepeatedScalarFieldContainer[int]
    in_place: _containers.RepeatedScalarFieldContainer[int]
    corrections: _containers.RepeatedScalarFieldContainer[int]
    host_bytes: int
    transfer_costs: _containers.RepeatedScalarFieldContainer[int]
    stage_starts: _containers.RepeatedScalarFieldContainer[int]
    stage_costs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, forward_operations: _Optional[int] = ..., flops: _Optional[_Iterable[int]] = ..., moved_bytes: _Optional[_Iterable[int]] = ..., scratch_bytes: _Optional[_Iterable[int]] = ..., sizes: _Optional[_Iterable[int]] = ..., producers: _Optional[_Iterable[int]] = ..., readers: _Optional[_Iterable[int]] = ..., read_tensors: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[int]] = ..., must_save: _Optional[_Iterable[int]] = ..., never_save: _Optional[_Iterable[int]] = ..., fused: _Optional[_Iterable[int]] = ..., costs: _Optional[_Iterable[int]] = ..., save_costs: _Optional[_Iterable[int]] = ..., fused_differently: _Optional[_Iterable[int]] = ..., in_place: _Optional[_Iterable[int]] = ..., corrections: _Optional[_Iterable[int]] = ..., host_bytes: _Optional[int] = ..., transfer_costs: _Optional[_Iterable[int]] = ..., stage_starts: _Optional[_Iterable[int]] = ..., stage_costs: _Optional[_Iterable[int]] = ...) -> None: ...

class PlanPeakRequest(_message.Message):
    __slots__ = ("graph", "peak_bytes", "effort", "required_revision", "start", "start_offloaded")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    EFFORT_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_REVISION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    START_OFFLOADED_FIELD_NUMBER: _ClassVar[int]
    graph: Graph
    peak_bytes: int
    effort: int
    required_revision: int
    start: _containers.RepeatedScalarFieldContainer[int]
    start_offloaded: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, graph: _Optional[_Union[Graph, _Mapping]] = ..., peak_bytes: _Optional[int] = ..., effort: _Optional[int] = ..., required_revision: _Optional[int] = ..., start: _Optional[_Iterable[int]] = ..., start_offloaded: _Optional[_Iterable[int]] = ...) -> None: ...

class PlanPeakResponse(_message.Message):
    __slots__ = ("saved", "peak_bytes", "fits", "stats", "revision", "cost", "lower_bound", "out_of_reach", "offloaded")
    SAVED_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    FITS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_REACH_FIELD_NUMBER: _ClassVar[int]
    OFFLOADED_FIELD_NUMBER: _ClassVar[int]
    saved: _containers.RepeatedScalarFieldContainer[int]
    peak_bytes: int
    fits: bool
    stats: Stats
    revision: int
    cost: int
    lower_bound: int
    out_of_reach: bool
    offloaded: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, saved: _Optional[_Iterable[int]] = ..., peak_bytes: _Optional[int] = ..., fits: bool = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., revision: _Optional[int] = ..., cost: _Optional[int] = ..., lower_bound: _Optional[int] = ..., out_of_reach: bool = ..., offloaded: _Optional[_Iterable[int]] = ...) -> None: ...

class PlanFrontierRequest(_message.Message):
    __slots__ = ("graph", "effort", "required_revision")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    EFFORT_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_REVISION_FIELD_NUMBER: _ClassVar[int]
    graph: Graph
    effort: int
    required_revision: int
    def __init__(self, graph: _Optional[_Union[Graph, _Mapping]] = ..., effort: _Optional[int] = ..., required_revision: _Optional[int] = ...) -> None: ...

class PlanFrontierResponse(_message.Message):
    __slots__ = ("points", "stats", "revision")
    POINTS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    points: _containers.RepeatedCompositeFieldContainer[FrontierPoint]
    stats: Stats
    revision: int
    def __init__(self, points: _Optional[_Iterable[_Union[FrontierPoint, _Mapping]]] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., revision: _Optional[int] = ...) -> None: ...

class FrontierPoint(_message.Message):
    __slots__ = ("saved", "peak_bytes", "cost", "lower_bound", "offloaded")
    SAVED_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_FIELD_NUMBER: _ClassVar[int]
    OFFLOADED_FIELD_NUMBER: _ClassVar[int]
    saved: _containers.RepeatedScalarFieldContainer[int]
    peak_bytes: int
    cost: int
    lower_bound: int
    offloaded: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, saved: _Optional[_Iterable[int]] = ..., peak_bytes: _Optional[int] = ..., cost: _Optional[int] = ..., lower_bound: _Optional[int] = ..., offloaded: _Optional[_Iterable[int]] = ...) -> None: ...

class AllocateRequest(_message.Message):
    __slots__ = ("rooms", "call_graphs", "forward_moments", "backward_moments", "graphs", "forward_bytes", "saved_bytes", "backward_bytes", "costs", "ready", "required_revision", "offloaded_bytes", "host_bytes", "host_limit_bytes")
    ROOMS_FIELD_NUMBER: _ClassVar[int]
    CALL_GRAPHS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_MOMENTS_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_MOMENTS_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_BYTES_FIELD_NUMBER: _ClassVar[int]
    SAVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_BYTES_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_REVISION_FIELD_NUMBER: _ClassVar[int]
    OFFLOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    rooms: _containers.RepeatedScalarFieldContainer[int]
    call_graphs: _containers.RepeatedScalarFieldContainer[int]
    forward_moments: _containers.RepeatedScalarFieldContainer[int]
    backward_moments: _containers.RepeatedScalarFieldContainer[int]
    graphs: _containers.RepeatedScalarFieldContainer[int]
    forward_bytes: _containers.RepeatedScalarFieldContainer[int]
    saved_bytes: _containers.RepeatedScalarFieldContainer[int]
    backward_bytes: _containers.RepeatedScalarFieldContainer[int]
    costs: _containers.RepeatedScalarFieldContainer[int]
    ready: _containers.RepeatedScalarFieldContainer[bool]
    required_revision: int
    offloaded_bytes: _containers.RepeatedScalarFieldContainer[int]
    host_bytes: _containers.RepeatedScalarFieldContainer[int]
    host_limit_bytes: int
    def __init__(self, rooms: _Optional[_Iterable[int]] = ..., call_graphs: _Optional[_Iterable[int]] = ..., forward_moments: _Optional[_Iterable[int]] = ..., backward_moments: _Optional[_Iterable[int]] = ..., graphs: _Optional[_Iterable[int]] = ..., forward_bytes: _Optional[_Iterable[int]] = ..., saved_bytes: _Optional[_Iterable[int]] = ..., backward_bytes: _Optional[_Iterable[int]] = ..., costs: _Optional[_Iterable[int]] = ..., ready: _Optional[_Iterable[bool]] = ..., required_revision: _Optional[int] = ..., offloaded_bytes: _Optional[_Iterable[int]] = ..., host_bytes: _Optional[_Iterable[int]] = ..., host_limit_bytes: _Optional[int] = ...) -> None: ...

class AllocateResponse(_message.Message):
    __slots__ = ("options", "fits", "stats", "revision")
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FITS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    options: _containers.RepeatedScalarFieldContainer[int]
    fits: bool
    stats: Stats
    revision: int
    def __init__(self, options: _Optional[_Iterable[int]] = ..., fits: bool = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., revision: _Optional[int] = ...) -> None: ...

class ReportStepRequest(_message.Message):
    __slots__ = ("limit_bytes", "measured_bytes", "recomputed_share", "offloaded_bytes")
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEASURED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_SHARE_FIELD_NUMBER: _ClassVar[int]
    OFFLOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    limit_bytes: int
    measured_bytes: int
    recomputed_share: float
    offloaded_bytes: int
    def __init__(self, limit_bytes: _Optional[int] = ..., measured_bytes: _Optional[int] = ..., recomputed_share: _Optional[float] = ..., offloaded_bytes: _Optional[int] = ...) -> None: ...

class ReportStepResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Stats(_message.Message):
    __slots__ = ("method", "seconds", "peak_bytes")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    method: str
    seconds: float
    peak_bytes: int
    def __init__(self, method: _Optional[str] = ..., seconds: _Optional[float] = ..., peak_bytes: _Optional[int] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("version", "revision", "memory_limit_bytes", "max_solve_bytes", "max_message_bytes", "threads", "max_queue", "solves_running", "solves_waiting", "reserved_bytes")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_SOLVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_FIELD_NUMBER: _ClassVar[int]
    SOLVES_RUNNING_FIELD_NUMBER: _ClassVar[int]
    SOLVES_WAITING_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    version: str
    revision: int
    memory_limit_bytes: int
    max_solve_bytes: int
    max_message_bytes: int
    threads: int
    max_queue: int
    solves_running: int
    solves_waiting: int
    reserved_bytes: int
    def __init__(self, version: _Optional[str] = ..., revision: _Optional[int] = ..., memory_limit_bytes: _Optional[int] = ..., max_solve_bytes: _Optional[int] = ..., max_message_bytes: _Optional[int] = ..., threads: _Optional[int] = ..., max_queue: _Optional[int] = ..., solves_running: _Optional[int] = ..., solves_waiting: _Optional[int] = ..., reserved_bytes: _Optional[int] = ...) -> None: ...
