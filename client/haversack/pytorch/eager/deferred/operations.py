"""What each operator on a deferred tensor gives.

- A view is another deferred tensor on the same buffer.
- A wide result of a row-wise operator is deferred in its turn. So is such a write in place.
- A narrow result is computed at once, in chunks.
- Any other operator runs on whole tensors.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from haversack.errors import brief, warn
from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.compat import autograd_state, dispatch, nodes, tensor_info, wrappers
from haversack.pytorch.eager import operators
from haversack.pytorch.eager.deferred import computing, gradients, simpler, views
from haversack.pytorch.eager.deferred.leaves import Leaf
from haversack.pytorch.eager.deferred.loops import empty_like
from haversack.pytorch.eager.deferred.tensor import Deferred, deferred_in
from haversack.pytorch.eager.deferred.terms import Expression, Term, mapped, on_meta, shaped
from haversack.pytorch.eager.recorder import tensors_in
from haversack.pytorch.rewrites.interface import UnsupportedError
from haversack.pytorch.rewrites.rowwise.axes import OpKind, kind_of_operator
from haversack.pytorch.rewrites.rowwise.region import THIN_RATIO
from haversack.pytorch.runtime import failures

aten = torch.ops.aten

# A seed that the script has had computed so many times over is made whole.
_MAX_TIMES_COMPUTED = 32
_FILLS = {"zeros": 0, "ones": 1}


def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Handle a call with at least one deferred tensor, and return its result."""
    if operator is wrappers.MAY_ASSIGN_DATA:
        return wrappers.before_assigning_data(*args)
    kernel = wrappers.composite_kernel(operator)
    if kernel:
        return kernel(*args, **kwargs)
    call = OperatorCall(operator, args, kwargs, None)
    deferred = deferred_in(_tensors(call))
    context = deferred[0].buffer.context
    fault = None
    is_narrowing = kind_of_operator(operator) in (OpKind.MATMUL, OpKind.REDUCTION)
    if not (is_narrowing or operators.traits_of(operator).is_view):
        gradients.fill(context)
    try:
        return _without_memory(call, deferred)
    except UnsupportedError:
        pass
    except Exception as error:
        if failures.lacks_memory(error):
            raise
        fault = brief(error)
    gradients.fill(context)
    result = _on_whole(call)  # If the script's own call is wrong, this raises PyTorch's error.
    if fault is not None:
        warn(f"{operator} could not be computed in chunks, and took all its memory: {fault}")
    return result


def term_for(call: OperatorCall) -> Term:
    args = mapped(tuple(call.args), Tensor, _expression_of)
    kwargs = {name: mapped(each, Tensor, _expression_of) for name, each in call.kwargs.items()}
    return Term(call.operator, args, kwargs, on_meta(call.operator, args, kwargs))


def _without_memory(call: OperatorCall, deferred: list[Deferred]) -> Any:
    """Raises `UnsupportedError` if the operator needs whole tensors."""
    first = deferred[0]
    traits = operators.traits_of(call.operator)
    if call.operator.namespace != "aten" or torch.Tag.inplace_view in call.operator.tags:
        raise UnsupportedError(call.name)
    if any(each.is_rebound for each in deferred):
        raise UnsupportedError("an operand is no longer a view of its buffer")
    if call.name == "is_same_size":
        return call.args[0].shape == call.args[1].shape
    if call.name == "is_pinned":
        return False
    if not all(_can_combine(each, first) for each in _tensors(call)):
        raise UnsupportedError("an operand is of another kind, or on another device")
    if wrappers.is_accumulating():
        raise UnsupportedError("a leaf's gradient is a plain tensor")
    if traits.is_view:
        return _views(call, first)
    if call.name.endswith("_like") or call.name.startswith("new_"):
        return _factory(call, first)

    return _computed(call, deferred)


def _computed(call: OperatorCall, deferred: list[Deferred]) -> Any:
    """Defer an operator that reads values, or compute it in chunks."""
    traits = operators.traits_of(call.operator)
    seed = deferred[0].buffer.seed
    if seed.times_computed > _MAX_TIMES_COMPUTED:
        seed_buffer = None if seed.buffer is None else seed.buffer()
        if seed_buffer is not None:
            seed_buffer.make_whole()
    if not all(_is_real(each) for each in _tensors(call)):
        raise UnsupportedError("an operand is empty or complex")
    if traits.written:
        return _in_place(call)
    wide = [each for each in deferred if _stays_deferred(each)]
    if not wide:
        raise UnsupportedError("no operand is wide")
    rule = simpler.rule_for(call)
    if rule:
        return rule(*call.args, **call.kwargs)
    if traits.is_random:
        raise UnsupportedError(call.name)
    return _row_wise(call, wide)


def _row_wise(call: OperatorCall, wide: list[Deferred]) -> Any:
    kind = kind_of_operator(call.operator)
    largest = max(wide, key=Tensor.numel)
    seed = largest.buffer.seed
    context = largest.buffer.context
    if kind is OpKind.OTHER or call.kwargs.get("device") not in (None, seed.device):
        raise UnsupportedError(call.name)
    if any(each.device != seed.device and each.dim() for each in _tensors(call)):
        raise UnsupportedError("an operand is on another device")
    term = term_for(call)
    results = tensors_in(term.value)
    if not (results and all(each.numel() for each in results)):
        raise UnsupportedError("a result is empty")
    is_thin = all(THIN_RATIO * each.numel() <= largest.numel() for each in results)
    if kind in (OpKind.ELEMENTWISE, OpKind.ALONG) and not is_thin:
        if not isinstance(term.value, Tensor):
            raise UnsupportedError("several results are wide")
        if _is_worth_deferring(term.value, call, largest):
            return largest.with_contents(term)
        return computing.whole(term, seed, context)
    if not any(isinstance(each, Term) for each in term.inputs):
        raise UnsupportedError("all operands are whole")
    if kind is OpKind.MATMUL and not autograd_state.is_in_backward() and call.args[-2] is largest:
        seed.width.is_inner = True
    later = gradients.filled_later(term, seed, context)
    if later is not None:
        return later
    return computing.narrow(term, seed, context)


def _is_worth_deferring(like: Tensor, call: OperatorCall, operand: Deferred) -> bool:
    """Not if it is small, unless it is one of the many parts of a graph or of a gradient."""
    is_saved = torch.is_grad_enabled() and any(each.requires_grad for each in _tensors(call))
    return (
        is_saved
        or autograd_state.is_in_backward()
        or like.numel() > operand.buffer.seed.chunk_elements
    )


def _views(call: OperatorCall, operand: Deferred) -> Any:
    if operand is not call.args[0]:
        raise UnsupportedError(call.name)
    args = operand.like, *call.args[1:]
    like = on_meta(call.operator, args, dict(call.kwargs))
    on_like = OperatorCall(call.operator, args, call.kwargs, like)
    made = []
    with dispatch.WithoutModes():
        for place, result in enumerate(tensors_in(like)):
            made.append(operand.viewed(views.views_for(on_like, result, place), result))
    return made[0] if isinstance(like, Tensor) else made


def _factory(call: OperatorCall, operand: Deferred) -> Any:
    """Handle an operator such as `zeros_like`, which reads no values."""
    seed = operand.buffer.seed
    given = call.arguments
    like = on_meta(call.operator, (operand.like, *call.args[1:]), dict(call.kwargs))
    name = call.name.removeprefix("new_").removesuffix("_like")
    fill = given.get("fill_value", _FILLS.get(name))
    if name == "empty_strided" and autograd_state.is_in_backward():
        fill = 0  # Autograd is about to copy a gradient into it.
    is_wide = like.dim() > 1 and like.numel() > 0 and operand.columns in like.shape
    is_here = given.get("device") in (None, seed.device)
    if isinstance(fill, int | float) and is_wide and is_here and _stays_deferred(operand):
        return operand.with_contents(Term.filled(like, fill, seed.device))
    if name == "empty" and is_here:
        return empty_like(like, seed.device)
    blank = operand.like if call.name.endswith("_like") else shaped([0], operand.dtype)
    return call.operator(empty_like(blank, seed.device), *call.args[1:], **call.kwargs)


def _in_place(call: OperatorCall) -> Tensor:
    """Note a write to a deferred tensor, by giving its buffer a new term."""
    target = call.args[0]
    if not (isinstance(target, Deferred) and call.name.endswith("_")):
        raise UnsupportedError(call.name)
    buffer = target.buffer
    if buffer.term is None or operators.traits_of(call.operator).is_random:
        raise UnsupportedError(call.name)
    term_for(call)  # It checks the shapes and the types.
    others = call.args[1:]
    if call.name == "zero_":
        new: Expression = Term.filled(target.like, 0, buffer.seed.device)
    elif call.name == "fill_" and not isinstance(others[0], Tensor):
        new = Term.filled(target.like, others[0], buffer.seed.device)
    elif call.name in ("copy_", "fill_"):
        new = _expression_of(others[0].to(target.device))
        if new.value.dim() > target.dim():
            raise UnsupportedError(call.name)
        new = Term.of(aten.clone.default, Term.of(aten.expand.default, new, list(target.shape)))
    else:
        new = _out_of_place(call)
    if new.value.dtype is not target.dtype:
        kwargs = {"dtype": target.dtype}
        new = Term(aten._to_copy.default, (new,), kwargs, target.like)
    base = views.written(buffer.term, target.views, new)
    buffer.context.keep(base, buffer.seed)
    buffer.overwrite(base)
    return target


def _out_of_place(call: OperatorCall) -> Expression:
    """What an operator in place is to write."""
    is_put = call.name in ("_index_put_impl_", "index_put_")
    functional = aten.index_put.default if is_put else _out_of_place_operator(call.operator)
    plain = OperatorCall(functional, call.args[:4] if is_put else call.args, call.kwargs, None)
    rule = None if functional is None else simpler.rule_for(plain)
    if rule is not None:
        return Term.of(aten.clone.default, _expression_of(rule(*plain.args, **plain.kwargs)))
    if functional is None or kind_of_operator(functional) not in (OpKind.ELEMENTWISE, OpKind.ALONG):
        raise UnsupportedError(call.name)
    if any(each.device != call.args[0].device and each.dim() for each in _tensors(call)):
        raise UnsupportedError("an operand is on another device")
    return term_for(plain)


@functools.cache
def _out_of_place_operator(operator: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`. None if there is no such operator with the same arguments."""
    name, overload = operator.__name__.split(".")
    functional = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    if not nodes.is_operator(functional):
        return None
    own = dispatch.arguments_of(operator)
    others = dispatch.arguments_of(functional)
    is_alike = [each.name for each in own] == [each.name for each in others]
    return functional if is_alike and not any(each.is_written for each in others) else None


def _on_whole(call: OperatorCall) -> Any:
    """Run the operator on plain tensors.

    A deferred tensor that is only read, by one of PyTorch's own operators, stays deferred.
    """
    operator = call.operator
    traits = operators.traits_of(call.operator)
    if torch.Tag.inplace_view in operator.tags and isinstance(call.args[0], Deferred):
        target = call.args[0]
        others = mapped(tuple(call.args[1:]), Deferred, Deferred.make_whole)
        target.before_rebinding()
        target.change_shape(operator, (target, *others), dict(call.kwargs))
        return target
    only_reads = traits.declares_writes and operator.namespace == "aten"
    written = [
        t for each in traits.written for t in tensors_in(each.of(call.args, dict(call.kwargs)))
    ]
    plain_by_id: dict[int, Tensor] = {}
    originals: dict[int, Deferred] = {}

    def plain(tensor: Deferred) -> Tensor:
        if id(tensor) not in plain_by_id:
            is_read = only_reads and not any(tensor is each for each in written)
            values = _to_read(tensor) if is_read else tensor.make_whole()
            plain_by_id[id(tensor)] = values
            if written:  # The operator returns what it has written.
                originals[id(values)] = tensor
        return plain_by_id[id(tensor)]

    for tensor in deferred_in(written):  # First, since another view of it may be read.
        if call.name.endswith("_"):
            tensor.make_whole()
        else:  # An `out` argument may be resized.
            tensor.before_rebinding()
            if not tensor.numel():
                others = mapped(tuple(call.args), Deferred, Deferred.make_whole)
                return tensor.change_shape(operator, others, dict(call.kwargs))
    kwargs = {name: mapped(each, Deferred, plain) for name, each in call.kwargs.items()}
    result = dispatch.call(operator, mapped(tuple(call.args), Deferred, plain), kwargs)
    return mapped(result, Tensor, lambda each: originals.get(id(each), each))


def _to_read(tensor: Deferred) -> Tensor:
    """Its values. A derivative, such as that of `max`, may later compare with these very bits."""
    is_saved = tensor.requires_grad and torch.is_grad_enabled()
    return tensor.lasting_values() if is_saved else tensor.values_to_read()


def _stays_deferred(tensor: Deferred) -> bool:
    """Whether wide results of it are deferred. A head's are, even once the head itself is whole."""
    seed = tensor.buffer.seed
    is_wide = tensor.dim() > 0 and not tensor.is_narrow
    if tensor.buffer.whole is None:
        return is_wide
    return is_wide and seed.is_worth_going_on and tensor.buffer.context.interceptor.is_watching()


def _can_combine(tensor: Tensor, deferred: Deferred) -> bool:
    """Whether a noted operator can have both as operands."""
    if not (isinstance(tensor, Deferred) or tensor_info.is_dense(tensor)):
        return False
    is_number = tensor.is_cpu and tensor.dim() == 0
    return tensor.device == deferred.device or is_number or not tensor.is_floating_point()


def _is_real(tensor: Tensor) -> bool:
    return not tensor.is_complex() and tensor.numel() > 0


def _expression_of(tensor: Tensor) -> Expression:
    return tensor.expression() if isinstance(tensor, Deferred) else Leaf(tensor)


def _tensors(call: OperatorCall) -> list[Tensor]:
    return tensors_in([call.args, list(call.kwargs.values())])
