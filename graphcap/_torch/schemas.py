"""Says what is known of a torch op before it runs: what it writes, and whether a graph may hold it."""

import enum
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves

from graphcap._ir.footprints import Span
from graphcap._torch import tensors

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_LEAVES = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device})

WORKSPACE: Span = (1, 2)
"""This span stands for the memory that cuBLAS uses in every product."""


class OpKind(enum.Enum):
    """Says whether a graph can hold an op."""

    CAPTURABLE = enum.auto()
    BETWEEN_GRAPHS = enum.auto()
    """A graph would point into a library's own memory, such as a cuFFT plan's, which a cache may drop."""
    NEEDS_HOST = enum.auto()
    UNCAPTURABLE = enum.auto()
    """A failed attempt to capture such an op may leave a library, such as cuSOLVER, broken for the process."""


_NEEDS_HOST = (
    r"(is_)?nonzero(_numpy)?|argwhere|masked_select|_unique2|unique_dim|unique_consecutive|bincount|item"
    r"|_linalg_check_errors"
)
_OVERLOADS_THAT_NEED_HOST = ("where.default", "repeat_interleave.self_Tensor")
_BETWEEN_GRAPHS = r"_?fft_\w+|stft|linalg_(cholesky|inv|lu_factor)_ex|_?linalg_solve_(ex|triangular)|linalg_lu_solve"
_JUST_ARITHMETIC = r"linalg_(vector_norm|norm|cross|vecdot|diagonal|matmul|multi_dot)|_?linalg__?powsum"
_UNCAPTURABLE = (
    r"_?linalg_\w+|_?cholesky\w*|_?lu_\w+|geqrf|or[gm]qr|triangular_solve|svd|qr|inverse|pinverse|s?logdet|det"
    r"|nuclear_norm|matrix_(exp|power)|resize\w*|set_|\w*sparse\w*|_cudnn_init_dropout_state|_cudnn_ctc_loss|_chunk_cat"
)
_SHOWS_VALUES = re.compile(
    r"__(bool|int|float|index|complex)__|_?unique\w*|_pack_padded_sequence|_nnz|_?values|_?(c?(row|col)_)?indices"
    r"|sparse_\w+_tensor"
)
"""These give a number or a size that depends on data, and have no op that is tagged so."""
_RECURRENT = r"_cudnn_rnn|lstm|gru|rnn_(tanh|relu)"
OWN_GENERATOR = "generator"
"""This name stands for a draw from a generator of the user's, which no graph knows and no check could rewind."""
_WITHOUT_A_LIBRARY = re.compile(
    r"_?(to_copy|copy_|fill_|zero_|cat|stack|index\w*|gather|scatter\w*|masked_fill_?|where|clone|softmax|cumsum|roll"
    r"|(new_)?(zeros|ones|full|empty)\w*|arange|sum|mean|a?max|a?min|any|all|arg(max|min)|std|var|repeat|flip"
    r"|unsafe_view|linalg_(vector_norm|cross)|scalar_tensor|foreach_(?!mm)\w+|(select|slice)_backward|log_softmax"
    r"|(log_)?softmax_backward_data|(mse|nll)_loss\w*|normal_|uniform_|rand\w*|embedding|native_(layer|batch)_norm\w*)"
)
_ASSERT_NOTHING = re.compile(
    r"_?(to_copy|copy_|fill_|zero_|cat|stack|(log_)?softmax|logsumexp|(new_)?(zeros|ones|full|empty)\w*|arange|sum|mean"
    r"|a?max|a?min|any|all|is_(all|any)_true|std|var|unsafe_view|(add|badd|b)?b?mm|linalg_vector_norm|mse_loss|normal_"
    r"|uniform_|randn?(_like)?)"
)


@functools.cache
def kind_of(func: OpOverload) -> OpKind:
    name = func.overloadpacket.__name__
    if torch.Tag.data_dependent_output in func.tags or re.fullmatch(_NEEDS_HOST, name):
        return OpKind.NEEDS_HOST
    if func.__name__ in _OVERLOADS_THAT_NEED_HOST:
        return OpKind.NEEDS_HOST
    if re.fullmatch(_BETWEEN_GRAPHS, name):
        return OpKind.BETWEEN_GRAPHS
    if func.namespace != "aten" or (re.fullmatch(_UNCAPTURABLE, name) and not re.fullmatch(_JUST_ARITHMETIC, name)):
        return OpKind.UNCAPTURABLE
    return OpKind.CAPTURABLE


def kind_of_call(func: OpOverload, args: Arguments, kwargs: Keywords) -> OpKind:
    """Return the op's kind, except that a recurrent layer with dropout cannot be captured.

    cuDNN keeps the state of that dropout in a buffer, which torch replaces after each new seed.
    """
    if re.fullmatch(_RECURRENT, func.overloadpacket.__name__):
        given = _by_name(func, args, kwargs)
        if given.get("dropout") and given.get("train"):
            return OpKind.UNCAPTURABLE
    return kind_of(func)


def may_be_captured(name: str) -> bool:
    """Return True if it is safe to try to capture the function with this name, whatever its arguments."""
    is_risky = re.fullmatch(f"{_BETWEEN_GRAPHS}|{_UNCAPTURABLE}|{_RECURRENT}|{OWN_GENERATOR}", name)
    return not is_risky or bool(re.fullmatch(_JUST_ARITHMETIC, name))


def shows_values(name: str, args: Sequence[Any], kwargs: Keywords) -> bool:
    """Return True if the function with this name may give a result, or a size, that tells Python of a tensor's values.

    Either its op says so, or it is given a tensor where it takes a number.
    """
    name, operands = name.partition(".")[0], [*args, *kwargs.values()]
    if name == "where":
        return len(operands) == 1
    if name == "one_hot":
        return len(operands) != 2 or type(operands[1]) is not int or operands[1] < 0
    if name == "repeat_interleave":
        return len(operands) == 1 or len(tensors_in(operands)) > 1
    is_by_data, takes_tensors = _facts_of(name)
    if is_by_data or _SHOWS_VALUES.fullmatch(name):
        return True
    others = [value for place, value in (*enumerate(args), *kwargs.items()) if place not in takes_tensors]
    with tensors.subclasses_disabled():
        return any(tensor.numel() == 1 for tensor in tensors_in(others))


@functools.cache
def _facts_of(name: str) -> tuple[bool, frozenset[int | str]]:
    """Return whether a result may depend on data, and the positions and keywords at which the op takes tensors."""
    if name.startswith("__"):  # an operator
        return False, frozenset(range(3))
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, OpOverloadPacket) or name == "tensor":  # a cast or a copy
        return False, frozenset({0, "input", "data"})
    overloads = [getattr(packet, overload) for overload in packet.overloads()]  # type: ignore[no-untyped-call]
    places: set[int | str] = {"input"}
    for func in overloads:
        for at, argument in enumerate(func._schema.arguments):
            if "Tensor" in str(argument.type):
                places.update([argument.name] if argument.kwarg_only else [argument.name, at])
    is_by_data = (
        kind_of(func) is OpKind.NEEDS_HOST or torch.Tag.dynamic_output_shape in func.tags for func in overloads
    )
    return any(is_by_data), frozenset(places | {"out"})


def _by_name(func: OpOverload, args: Arguments, kwargs: Keywords) -> Keywords:
    return dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs


def inputs_of(func: OpOverload, args: Arguments, kwargs: Keywords) -> list[Any]:
    """List an op's arguments in the order of its schema, with the defaults but without ``out``."""
    return [*args, *(kwargs.get(name, default) for name, default in _defaults_of(func)[len(args) :])]


@functools.cache
def _defaults_of(func: OpOverload) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in func._schema.arguments if not argument.is_out]


def counting_writes(run: Callable[[], Any], func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """Run an op, and raise the version of each tensor that it writes.

    An op on lists leaves that to its inner ops, which do not count their writes under a dispatch mode.
    """
    before = [(tensor, tensors.version(tensor)) for tensor in written_by(func, args, kwargs)]
    result = run()
    tensors.count_writes([tensor for tensor, version in before if tensors.version(tensor) == version])
    return result


@functools.cache
def takes_any_values(func: OpOverload) -> bool:
    """Return True if an op asserts nothing about its operands' values on the device."""
    name = func.overloadpacket.__name__
    return torch.Tag.pointwise in func.tags or bool(func.is_view) or bool(_ASSERT_NOTHING.fullmatch(name))


@functools.cache
def does_work(func: OpOverload) -> bool:
    return not func.is_view and not re.search("empty|_unsafe_view|lift_fresh|_local_scalar_dense", func.__name__)


@functools.cache
def may_use_a_library(func: OpOverload) -> bool:
    is_simple = torch.Tag.pointwise in func.tags or func.is_view
    return not is_simple and not _WITHOUT_A_LIBRARY.fullmatch(func.overloadpacket.__name__)


@functools.cache
def is_composite(func: OpOverload) -> bool:
    """Return True if all that an op does is to call other ops."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func._name)
    own = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return func.namespace == "aten" and has("CompositeImplicitAutograd") and not any(map(has, own))


@functools.cache
def is_pure_view(func: OpOverload) -> bool:
    """Return True if an op never copies. In inference mode ``reshape`` arrives whole, as a view that may copy."""
    return bool(func.is_view) and not func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def tensors_in(*trees: object) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for tree in trees:
        if isinstance(tree, torch.Tensor):
            found.append(tree)
        elif (cls := type(tree)) is tuple or cls is list or cls is dict:
            found += tensors_in(*(tree.values() if cls is dict else tree))  # type: ignore[attr-defined, misc]
        elif cls not in _LEAVES:
            found += (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return found


def written_by(func: OpOverload, args: Arguments, kwargs: Keywords) -> list[torch.Tensor]:
    given = _by_name(func, args, kwargs)
    writes = [a.name for a in func._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    if re.search("batch_norm|instance_norm", func.__name__):  # their schemas do not admit to updating the statistics
        writes += ["running_mean", "running_var"]
    writes += ["reserve"] if "rnn_backward" in func.__name__ else []  # nor that cuDNN works in this
    return tensors_in([given.get(name) for name in writes])
