"""Tensors that say that they are on a card, and the rules that torch's CUDA operators hold them to."""

from functools import partial

import torch
from torch import Tensor

from tests.card import hollow
from tests.card.device import CardError, caller
from tests.card.hollow import is_large, is_view, mapped, tensors_in

aten = torch.ops.aten
CPU = torch.device("cpu")
ALLOCATORS = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
INDEXERS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class CardTensor(Tensor):
    """Its values are in `contents`, a tensor on the host."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, contents, card, node):
        allocation = card.allocation_of(contents.untyped_storage())
        self = Tensor._make_wrapper_subclass(
            cls, contents.shape, contents.stride(), contents.storage_offset(), dtype=contents.dtype, device=card.device
        )
        self.contents, self.allocation, self.node = contents, allocation, node
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        node = next(x.node for x in tensors_in((args, kwargs)) if type(x) is CardTensor)
        return dispatch(node, operator, *args, **kwargs or {})

    def __repr__(self):
        return f"CardTensor({tuple(self.shape)}, {self.dtype}, {self.device})"

    def data_ptr(self):
        return self.contents.data_ptr()

    def untyped_storage(self):
        return self.contents.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    def new_tensor(self, data, dtype=None, device=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device)


def contents_of(value):
    return value.contents if type(value) is CardTensor else value


def allocations_in(tree):
    return [x.allocation for x in tensors_in(tree) if isinstance(x, CardTensor)]


def pin(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_page_locked")


def set_data(tensor, value):
    """`tensor.data = value`, which torch refuses if only one of them is a subclass."""
    if not isinstance(value, CardTensor):
        torch._C.TensorBase.data.__set__(tensor, value)
        return
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    moved = CardTensor(value.contents, value.allocation.card, value.node)
    tensor.__dict__.update(moved.__dict__, _is_param=is_parameter)
    tensor.__class__, moved.__class__ = CardTensor, type(tensor)
    torch._C._swap_tensor_impl(tensor, moved)


def dispatch(node, operator, /, *args, **kwargs):
    """Run an operator that has an argument or a result on a card."""
    if torch.is_inference_mode_enabled():
        # Without autograd, composite operators such as `to` and `item` arrive whole.
        if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if is_view(operator) and not args[0].is_inference():
            with torch.inference_mode(False):
                return dispatch(node, operator, *args, **kwargs)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if is_view(operator):
            views = operator(*mapped(contents_of, args), **kwargs)
            return mapped(lambda view: CardTensor(view, args[0].allocation.card, node), views)
        if torch.Tag.inplace_view in operator.tags:
            return _change_form(node, operator, args, kwargs)
        if operator is aten.copy_.default:
            return _copy(node, *args, **kwargs)
        if operator is aten._to_copy.default:
            return _convert(node, *args, **kwargs)
        if kwargs.get("device") is not None and kwargs["device"].type != "cuda":  # as in `ones_like(x, device="cpu")`
            return operator(*mapped(contents_of, args), **kwargs)
        if operator.overloadpacket in ALLOCATORS:
            return _allocate(node, operator, args, kwargs)
        return _compute(node, operator, args, kwargs)


def _change_form(node, operator, args, kwargs):
    """For operators such as `squeeze_`."""
    tensor = args[0]
    contents = operator(aten.alias(tensor.contents), *mapped(contents_of, args[1:]), **kwargs)
    tensor.contents, tensor.allocation = contents, tensor.allocation.card.allocation_of(contents.untyped_storage())
    with torch._C._DisableTorchDispatch():
        aten.as_strided_.default._op_dk(
            torch._C.DispatchKey.CPU, tensor, contents.shape, contents.stride(), contents.storage_offset()
        )
    return tensor


def _convert(node, source, *, device=None, non_blocking=False, pin_memory=None, **options):
    form = hollow.result_forms(aten._to_copy.default, (source,), options)
    if device is None or device.type == "cuda":
        target = CardTensor(form.zeros(), node.card(device or source.device), node)
    elif device.type == "meta":
        return form.on_meta()
    else:
        source.allocation.card.refuse_in_capture("a copy to the host")
        target = pin(form.zeros()) if non_blocking else form.zeros()
    return _copy(node, target, source, non_blocking)


def _copy(node, target, source, non_blocking=False):
    allocations = allocations_in((target, source))
    card = allocations[0].card
    work = partial(contents_of(target).copy_, contents_of(source).detach())
    if len(allocations) == 1:
        to_card = isinstance(target, CardTensor)
        if not (non_blocking and is_pinned(source if to_card else target)):
            card.synchronize("a copy to the card" if to_card else "a copy to the host")
        elif not to_card:
            work = partial(card.download, target, source.contents)
    if node.is_hollow and is_large(target):
        source.expand(target.shape)  # It raises if the shapes differ.
        work = None
    card.launch("copy", work, allocations)
    return target


def _card_for(node, operator, args, kwargs):
    """Return the card on which an operator runs. Raise where torch would, and note where the host would wait."""
    operands, indices = tensors_in((args, kwargs)), []
    if operator.overloadpacket in INDEXERS:
        operands, indices = tensors_in((args[0], args[2:])), tensors_in(args[1])
    devices = {x.device for x in operands if x.dim() or isinstance(x, CardTensor)}
    devices |= {x.device for x in indices if isinstance(x, CardTensor)}
    if len(devices) > 1:
        raise CardError(f"Expected all tensors to be on the same device: {operator} in {caller()}")
    wanted = kwargs.get("device")
    card = node.card(wanted if wanted is not None and wanted.type == "cuda" else devices.pop())
    if any(not isinstance(index, CardTensor) for index in indices):
        card.synchronize("an index from the host")
    elif any(index.dtype == torch.bool for index in indices):
        card.synchronize("a mask as an index")
    elif not indices and hollow.reads_values(operator) and kwargs.get("output_size") is None:
        card.synchronize(operator.overloadpacket.__name__)
    return card


def _allocate(node, operator, args, kwargs):
    card = node.card(kwargs.get("device") or args[0].device)
    contents = hollow.blank_result(operator, args, kwargs)
    if operator.overloadpacket is aten.new_empty and contents.is_floating_point() and not node.is_hollow:
        contents.fill_(torch.nan)  # A kernel's output: what it leaves unwritten must show.
    return CardTensor(contents, card, node)


def _compute(node, operator, args, kwargs):
    card, name = _card_for(node, operator, args, kwargs), operator.overloadpacket.__name__
    allocations = allocations_in((args, kwargs))
    plain_args, plain_kwargs = mapped(contents_of, (args, kwargs))
    if "device" in kwargs:
        plain_kwargs["device"] = CPU
    run = partial(operator, *plain_args, **plain_kwargs)
    inputs = tensors_in((plain_args, plain_kwargs))
    has_large_input = node.is_hollow and any(map(is_large, inputs))

    if operator._schema.is_mutable:
        card.launch(name, None if has_large_input else run, allocations)
        return hollow.written_tensors(operator, args, kwargs)

    result = None
    is_factory = not inputs or name.startswith("new_")
    if node.is_hollow and (has_large_input or is_factory) and _has_static_form(operator, args):
        blank = hollow.blank_result(operator, plain_args, plain_kwargs)
        if has_large_input or any(map(is_large, tensors_in(blank))):
            result = blank
    if result is None:
        result = run()
    replays = card.capturing is not None and not node.is_hollow
    card.launch(name, partial(_refresh, result, run) if replays else None, allocations)
    return mapped(lambda contents: CardTensor(contents, card, node), result)


def _has_static_form(operator, args):
    if operator.overloadpacket in INDEXERS:
        return all(index.dtype != torch.bool for index in tensors_in(args[1]))
    return not hollow.reads_values(operator)


def _refresh(result, run):
    for kept, fresh in zip(tensors_in(result), tensors_in(run()), strict=True):
        kept.copy_(fresh)
