"""Traces an operator's formulas for one request, and has Inductor compile them."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import derivatives, rules
from ..definition import Operator
from ..trees import tree_leaves, tree_map
from . import chunks, exchange, inductor, triton_code
from .cache import Built, Code
from .hints import hints_for
from .layout import Extent, Form
from .request import Request, float_options, unflatten
from .row_values import hoist_into_one_loop, hoist_row_values, store_long_formulas
from .tiling import ALIGNMENT, Bucket

OPTIONS = {
    # Keep subnormals, exact division and every cast that the formulas ask for.
    "eager_numerics.disable_ftz": True,
    "eager_numerics.division_rounding": True,
    "emulate_precision_casts": True,
    "cpp.enable_unsafe_math_opt_flag": False,
    "size_asserts": True,
    # A pool of compile workers would outlive the call and not survive a fork.
    "compile_threads": 1,
}
_GPU_OPTIONS = {
    # Triton drops every assertion without this.
    "assert_indirect_indexing": True,
    # One call's size says nothing of the next one's.
    "triton.autotune_pointwise": False,
    # Setting up the patterns takes seconds, and disturbs other threads as `make_fx` does.
    "pattern_matcher": False,
    # Terms join the loop of their reduction only if they keep the order that `chunks` gave them.
    "pick_loop_orders": False,
    # A long formula is many nodes, and in two kernels it would store what they share.
    "max_fusion_size": 256,
    "triton.max_tiles": 1,
    "triton.coalesce_tiling_analysis": False,
    # It would add up a column's terms in one long sequence.
    "triton.mix_order_reduction": False,
    # Programs turn these on for their own graphs. A CUDA graph would overwrite earlier results.
    **dict.fromkeys(("triton.cudagraphs", "cpp_wrapper", "combo_kernels"), False),
    **dict.fromkeys(("max_autotune", "max_autotune_pointwise", "coordinate_descent_tuning"), False),
}
_LENGTH = Bucket(257)


@torch.no_grad()
def build(op: Operator, request: Request) -> Built:
    call, options = request.call, {**OPTIONS, "cpp.dynamic_threads": request.threaded}
    options["cpp.threads"] = 1 + request.threaded
    if request.gpu:
        options |= {**_GPU_OPTIONS, "deterministic": request.deterministic}
        options["use_fast_math"] = hints_for(op).fast_exp and call.dtype.itemsize == 2

    with inductor.session(options, request.device, request.huge) as session:
        sizes = [session.size(bucket) for bucket in request.buckets]
        binned, length = list(sizes), []
        if call.segments is not None:
            binned[call.dims[0]] = session.size(_LENGTH)
            length = [binned[call.dims[0]]]
        examples: list[Any] = [
            _example(session, request, form, binned if form.binned else sizes)
            for form in request.tensor_forms
        ]
        for _ in float_options(op):
            examples.append(session.tensor((), (), call.compute_dtype, torch.device("cpu")))
        examples += length

        chain, structure = exchange.Chain(), None

        def formulas(*arguments: Any) -> list[Tensor]:
            nonlocal structure
            results, statistics = _formulas(op, request, arguments)
            structure = tree_map(lambda _: ..., statistics)
            return [*(x.contiguous() for x in tree_leaves((results, statistics))), *chain.end]

        module = session.trace(formulas, examples, chain.decompositions() if call.group else {})
        # An operator's methods each start from the inputs, so they repeat each other's work.
        module = inductor.without_repeats(module)
        if not request.gpu:
            is_matrix = call.rank == 2 and call.dims == (-1,) and not call.group
            by_rows = is_matrix and hints_for(op).row_by_row
            (hoist_into_one_loop if by_rows else hoist_row_values)(module)
            store_long_formulas(module)
        elif call.allows_float64:
            # A stored value may cost a launch, which is worth it only to spare elements float64.
            hoist_row_values(module, slow=torch.float64)
        if request.gpu and chunks.has_reductions(module):
            arranged = functools.partial(chunks.run_in_chunks, module, request.buckets)
            module = session.trace(arranged, examples)
        with triton_code.tuned_for(module, session.symbols) if request.gpu else nullcontext():
            run, results, source, aligned = session.compile(module, examples)
    results = results[: len(results) - len(chain.end)]
    forms = tuple(_form_of(x, call.dims, length) for x in results)
    return Built(run, forms, structure, Code(source, options, aligned) if source else None)


def _example(session: inductor.Session, request: Request, form: Form, sizes: list[Any]) -> Tensor:
    aligned = bool(request.buckets) and request.buckets[-1].aligned and form.has_rows

    def pitch(step: Any) -> Any:
        return session.size(Bucket(inductor.hint(step) + ALIGNMENT, aligned=aligned))

    dtype = form.bools_as if form.dtype is torch.bool else form.dtype
    # Inductor copies a tensor that is less aligned than its example was.
    offset = int(request.gpu and not aligned)
    return session.tensor(*form.geometry(sizes, pitch), dtype, request.device, offset)


def _formulas(op: Operator, request: Request, arguments: Sequence[Any]) -> tuple[Any, Any]:
    """The result and the statistics, or the gradients and None."""
    op, call, operands, incoming = request.unpack(op, arguments)
    if request.wanted:
        *saved, grad = incoming
        statistics = unflatten(request.structure, saved)
        return derivatives.gradients(op, call, request.wanted, grad, operands, statistics), None
    if request.gpu:
        rules.assert_valid(op, call, operands)
    return rules.value(op, call, operands)


def _form_of(x: Tensor, dims: Sequence[int], length: Sequence[Any]) -> Form:
    extents = tuple(Extent.ONE if n == 1 else Extent.FULL for n in x.shape)
    binned = bool(length and extents) and inductor.is_same(x.shape[dims[0]], length[0])
    return Form(x.dtype, extents, binned)
