from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Note(_message.Message):
    __slots__ = ("terms", "rendezvous_port", "drain", "stopped", "error", "shards_failed")
    TERMS_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_PORT_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FAILED_FIELD_NUMBER: _ClassVar[int]
    terms: Terms
    rendezvous_port: int
    drain: bool
    stopped: bool
    error: str
    shards_failed: ShardsFailed
    def __init__(self, terms: _Optional[_Union[Terms, _Mapping]] = ..., rendezvous_port: _Optional[int] = ..., drain: bool = ..., stopped: bool = ..., error: _Optional[str] = ..., shards_failed: _Optional[_Union[ShardsFailed, _Mapping]] = ...) -> None: ...

class ShardsFailed(_message.Message):
    __slots__ = ("rendezvous_port", "cause")
    RENDEZVOUS_PORT_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    rendezvous_port: int
    cause: str
    def __init__(self, rendezvous_port: _Optional[int] = ..., cause: _Optional[str] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("values",)
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.ScalarMap[str, str]
    def __init__(self, values: _Optional[_Mapping[str, str]] = ...) -> None: ...
