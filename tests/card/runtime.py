"""Stands in for `torch.cuda`, and lets a CPU build of torch make tensors on a card."""

import ctypes
from contextlib import contextmanager, nullcontext
from functools import partial, partialmethod
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.utils._device import _device_constructors

from tests.card.device import CardError, Graph, caller
from tests.card.hollow import Form, is_large, tensors_in
from tests.card.tensors import allocations_in, contents_of, dispatch, is_pinned, pin, set_data

aten = torch.ops.aten
# These may have no argument on the card, so torch looks for their CUDA kernels. It copies so in `torch.tensor`.
FACTORIES = (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.scalar_tensor.default, aten.copy_.default),
    *(aten.zeros.default, aten.ones.default, aten.full.default, aten.eye.default, aten.linspace.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
    *(aten.rand.default, aten.randn.default, aten.randint.default, aten.randint.low),
)
CUDA, META = 1, 14
"""In c10's `DeviceType`."""


class Event:
    def __init__(self, node, **_):
        self._node, self._card, self._launches = node, None, 0

    def record(self, stream=None):
        self._card = self._node.card()
        self._launches = self._card.queued

    def wait(self, stream=None):
        """All streams are one."""

    def query(self):
        self._card.finish(self._launches)
        return True

    def synchronize(self):
        self._card.synchronize("an event", self._launches)


class Stream:
    """Work runs as it is queued, so no stream has to wait for another."""

    def __init__(self, node, device=None, **_):
        self._node = node

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self):
        event = Event(self._node)
        event.record()
        return event

    def synchronize(self):
        self._node.card().synchronize("a stream")


def class_on(node, base):
    """A class and not a function, since libraries annotate with `torch.cuda.Stream | None`."""
    return type(base.__name__, (base,), {"__init__": partialmethod(base.__init__, node)})


@contextmanager
def capture(node, graph, pool=None, **_):
    card = node.card()
    card.synchronize("a capture")
    card.empty_cache()
    card.begin_capture(graph, pool)
    try:
        yield
    finally:
        card.end_capture()


@contextmanager
def cuda_dispatch(node):
    """A CPU build has neither kernels nor a device guard for CUDA. The meta device's guard, a no-op, will do."""
    c10 = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    guards = (ctypes.c_void_p * (META + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    own_guard, guards[CUDA] = guards[CUDA], guards[META]
    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            for operator in FACTORIES:
                library.impl(operator, partial(dispatch, node, operator), "CUDA")
            yield
    finally:
        guards[CUDA] = own_guard


def patch_cuda(node, patch):
    product = node.product
    major, minor = divmod(product.capability, 10)
    properties = SimpleNamespace(
        name=f"simulated {product.name}",
        major=major,
        minor=minor,
        multi_processor_count=product.processors,
        total_memory=product.memory,
        shared_memory_per_block_optin=product.shared_memory,
    )
    functions = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
        "device_count": lambda: len(node.cards),
        "set_device": node.set_device,
        "current_device": lambda: node.card().device.index,
        "get_device_properties": lambda device=None: properties,
        "get_device_capability": lambda device=None: (major, minor),
        "get_device_name": lambda device=None: properties.name,
        "mem_get_info": lambda device=None: (node.card(device).free_bytes, product.memory),
        "memory_allocated": lambda device=None: node.card(device).live_bytes,
        "empty_cache": lambda: node.card().empty_cache(),
        "synchronize": lambda device=None: node.card(device).synchronize("the device"),
        "Event": class_on(node, Event),
        "Stream": class_on(node, Stream),
        "current_stream": partial(Stream, node),
        "stream": lambda stream: nullcontext(),
        "CUDAGraph": Graph,
        "graph": partial(capture, node),
        "is_current_stream_capturing": lambda: node.card().capturing is not None,
    }
    for name, function in functions.items():
        patch.setattr(torch.cuda, name, function)
    patch.setattr(torch.Tensor, "data", property(torch._C.TensorBase.data.__get__, set_data))
    attention = partial(fused_attention, node, functional.scaled_dot_product_attention)
    patch.setattr(functional, "scaled_dot_product_attention", attention)
    _patch_pinning(node, patch)


def _patch_pinning(node, patch):
    # `with torch.device(...)` lists torch's factories once for the process, and must not get the patched ones.
    _device_constructors()

    def pinned_copy(tensor):
        # A replay would copy from this address, whatever it holds by then.
        node.card().refuse_in_capture("pinning a host tensor")
        node.card().log.pinned_bytes += tensor.nbytes
        return pin(Form.of(tensor).zeros() if node.is_hollow and is_large(tensor) else tensor.clone())

    def make(factory, *args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        return pinned_copy(tensor) if pin_memory else tensor

    patch.setattr(torch.Tensor, "pin_memory", pinned_copy)
    patch.setattr(torch.Tensor, "is_pinned", is_pinned)
    for name in ("empty", "zeros", "ones", "full"):
        patch.setattr(torch, name, partial(make, getattr(torch, name)))


def fused_attention(node, attention, query, key, value, attn_mask=None, *args, **kwargs):
    """As on a card, it is one launch, and takes no memory for the scores."""
    operands = (query, key, value, attn_mask)
    if not allocations_in(operands):
        return attention(*operands, *args, **kwargs)
    if len({x.device for x in tensors_in(operands)}) > 1:
        raise CardError(f"Expected all tensors to be on the same device: attention in {caller()}")
    out = query.new_empty(*query.shape[:-1], value.shape[-1])
    plain, result = [contents_of(x) for x in operands], out.contents

    def work():
        result.copy_(attention(*plain, *args, **kwargs))

    out.allocation.card.launch("attention", None if node.is_hollow else work, allocations_in(operands))
    return out
