"""Follow each NaN and inf from where it appears, through every operator of a step."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from ..rules import domains
from ..torch_internals import is_in_backward, leaves_memory_unfilled, strided_parts
from ..values import (
    as_floats,
    bad_elements,
    fills_storage,
    first_index,
    float_parts,
    has_bad_elements,
    magnitude,
    readable,
    tensors_in,
)
from . import evidence
from .attribution import Attribution, sole_origin
from .callsite import Callsite, find_caller
from .ledger import HugeInput, Ledger, Origin, Record
from .operation import Operation
from .sites import Sites, safe_operator_arguments

# From here on, an input is worth mentioning when something computed from it overflows.
_HUGE = 1e4
# Each origin in a tensor costs a rerun, so a line in a long loop stops getting new ones.
_ORIGINS_PER_SITE = 4
_COPIES = {"copy", "to_copy", "fill", "index_put", "masked_fill", "scalar_tensor", "repeat"}


class Provenance:
    def __init__(self, ledger: Ledger, sites: Sites) -> None:
        self.latest: Origin | None = None  # of the last bad value that was read or written
        self.sent: Origin | None = None  # of the first bad gradient that went to other ranks
        self._ledger, self._sites = ledger, sites
        self._has_communicated = False
        self._applied_at: dict[str, tuple[Callsite, Callsite | None]] = {}  # each Function, last
        self._by_site: defaultdict[object, list[Origin]] = defaultdict(list)

    def start_afresh(self) -> None:
        """From now on, a line that has had faults before gets new origins for its next ones."""
        self._by_site.clear()

    def origins_of(self, tensors: list[Tensor]) -> list[Origin]:
        """The origins of the bad elements in `tensors`, the earliest real fault first."""
        found: set[Origin] = set()
        for part in float_parts(tensors):
            if has_bad_elements(part, self._ledger.limit):
                # Checking again also catches what was written behind the dispatcher's back.
                self.check_input(part, self._ledger.record_of(part), "step")
                found.update(self._ledger.origins_in(part))
        return sorted(found, key=lambda origin: (origin.is_deliberate, origin.number))

    def check_input(self, tensor: Tensor, record: Record, kernel: str) -> None:
        """Give an origin to the bad elements of a tensor that no operator of the step has made."""
        if (values := as_floats(tensor)) is None:
            return
        whole = record.whole.view(tensor.untyped_storage()) if record.whole else None
        whole = None if whole is None else as_floats(whole)
        if whole is None or whole.dtype != values.dtype or whole.numel() < values.numel():
            whole = values
        largest = magnitude(values)
        if not math.isfinite(largest) or largest > self._ledger.limit:
            self._add_input_origins(values, whole, kernel)
            largest = magnitude(readable(values).nan_to_num(0.0, 0.0, 0.0))
        if largest >= _HUGE and record.huge_input is None:
            name = self._sites.name_of(tensor) or "an input"
            record.huge_input = HugeInput(largest, f"{name} has {evidence.largest_values(whole)}")
        record.is_checked = record.is_checked or fills_storage(values)

    def note_read(self, record: Record) -> None:
        if isinstance(origin := record.blame, Origin) and _is_real(origin):
            self.latest = origin

    def note_collective(self, tensors: list[Tensor]) -> None:
        """Prepare for other ranks' values, which arrive unseen and at any time."""
        self._has_communicated = True
        for part in float_parts(tensors):
            record = self._ledger.record_of(part)
            record.is_shared = True
            real = [origin for origin in self._ledger.origins_in(part) if _is_real(origin)]
            if not real:
                record.blame = None
            elif is_in_backward():  # a gradient, and not a metric that may well be NaN
                self.sent = self.sent or min(real, key=lambda origin: origin.number)

    def note_arrivals(self, tensors: list[Tensor]) -> None:
        for part in float_parts(tensors):
            self._ledger.record_of(part, is_made=True).is_shared = True

    def note_function(
        self, name: str, callsite: Callsite, tensors: list[Tensor], made: list[Tensor]
    ) -> None:
        """A custom Function holds `tensors`, and has just `made` others."""
        site, parts = self._sites.current(name), float_parts(tensors)
        if site.phase == "forward":
            self._applied_at[name] = callsite, find_caller(callsite)
        callsite, caller = self._applied_at.get(name, (site.callsite, site.caller))
        site = site._replace(callsite=callsite, caller=caller)
        given: list[Origin] = []
        for part in parts:
            if not (record := self._ledger.record_of(part)).is_checked and not record.writer:
                self.check_input(part, record, name)
            given += filter(_is_real, self._ledger.origins_in(part))
        first = min(given, key=lambda origin: origin.number, default=None)
        own = [part for part in parts if not self._ledger.record_of(part).predates_step]
        for part in own + float_parts(made):
            self._ledger.record_of(part).writer = site._replace(op=name, call=None), first

    def check_outputs(
        self, operation: Operation, outputs: list[Tensor], read: list[Record]
    ) -> None:
        """Give an origin, old or new, to every bad element that `operation` has just written."""
        ledger = self._ledger
        huge = max((record.huge_input for record in read if record.huge_input), default=None)
        is_clean = all(record.blame is None and record.writer is None for record in read)
        if operation.schema.only_moves and not huge and is_clean:
            return
        parts = float_parts(outputs)
        if huge:
            for part in parts:
                if not magnitude(part) < _HUGE:
                    ledger.record_of(part).huge_input = huge
        if not any(has_bad_elements(part, ledger.limit) for part in parts):
            return
        if (sole := sole_origin(operation, parts, ledger)) and not _is_stand_in(sole):
            for part in parts:
                ledger.record_of(part).blame = sole
            self._note_use(sole, operation)
            return
        # An extension's kernel or NumPy may have written to an input without being seen.
        only_read = (t for t in operation.inputs if not any(t is w for w in operation.written))
        for part in float_parts(only_read):
            if (record := ledger.record_of(part)).blame is None and has_bad_elements(part):
                self.check_input(part, record, operation.schema.name)
        attribution = Attribution(operation, parts, ledger)
        for part, shares in zip(parts, attribution.shares, strict=True):
            claims = [(origin, mask) for origin, mask in shares.items() if origin]
            for origin, _ in claims:
                self._note_use(origin, operation)
            if (made := shares.get(None)) is not None:
                if (
                    operation.has_constant(math.isinf)
                    and (constant := made & readable(part).isinf()).any()
                ):
                    claims.append((self._constant(operation, part, constant), constant))
                    made = made ^ constant
                if made.any():
                    fault = self._fault(operation, part, made, attribution, huge)
                    claims.append((fault, made))
            if operation.schema.name != "scalar_tensor":  # has yet to be put in its place
                for origin, mask in list(claims):
                    if _is_stand_in(origin):
                        claims += self._stood_in_for(mask)
            if claims:
                ledger.assign(part, claims)

    def _note_use(self, origin: Origin, operation: Operation) -> None:
        name, is_data = operation.schema.name, origin.site.phase == "input" or origin.is_written_nan
        if is_data and not (origin.first_use or operation.schema.only_moves or name in _COPIES):
            origin.first_use = self._sites.current(name)
            if origin.first_use.call:
                origin.first_use.call.is_suspect = True

    def _stood_in_for(self, mask: Tensor) -> list[tuple[Origin, Tensor]]:
        """The origins of the NaNs in a safeops operator's arguments, where they meet `mask`."""
        claims = []
        for argument in float_parts(safe_operator_arguments()):
            sizes = zip(reversed(argument.shape), reversed(mask.shape), strict=False)
            lines_up = argument.dim() <= mask.dim() and all(a in (1, b) for a, b in sizes)
            for origin, bad in self._ledger.origins_in(argument).items():
                nan = bad & argument.isnan()
                claims.append((origin, mask & (nan if lines_up else nan.any()).to(mask.device)))
        return sorted(claims, key=lambda claim: -claim[0].number)

    def _add(self, origin: Origin) -> Origin:
        site = origin.site
        kind = (site.phase, site.kernel, origin.is_deliberate, origin.is_written_nan)
        earlier = self._by_site[site.callsite, id(site.module), kind]
        # Inputs that meet at one line are different tensors, and must keep their own names.
        if len(earlier) < _ORIGINS_PER_SITE or site.phase == "input":
            origin.site = site._replace(operands=None)  # an origin keeps no tensor alive
            earlier.append(self._ledger.add(origin))
            if site.call and _is_real(origin):
                site.call.is_suspect = True
        if _is_real(origin):
            self.latest = earlier[-1]
        return earlier[-1]

    def _add_input_origins(self, values: Tensor, whole: Tensor, kernel: str) -> None:
        ledger = self._ledger
        masks = ledger.origins_in(values)
        new = bad_elements(values, ledger.limit)
        for mask in masks.values():
            new &= ~mask
        if (writer := ledger.record_of(values).writer) and new.any():
            site, origin = writer
            if origin is None:
                lines = [evidence.count_bad(values, new, "result")]
                value = values[first_index(new)].item()
                origin = self._add(Origin(site, value, values.dtype, lines, is_unseen=True))
            ledger.assign(values, [*masks.items(), (origin, new)])
            return
        site = self._sites.current(kernel)._replace(phase="input", operands=None)
        name = self._sites.name_of(values) or "an input tensor"
        holder = "tensor" if name.startswith("an ") else name.partition(" ")[0]
        # A backend has buffers of its own, and data is first read in the forward pass.
        is_remote = self._has_communicated and is_in_backward()
        is_remote |= ledger.record_of(values).is_shared
        nan = values.isnan()
        added = {}
        for mask, may_be_constant in (
            (new & nan, False),
            (new & ~nan, holder in ("tensor", "buffer")),
        ):
            if mask.any():
                origin = Origin(site, values[first_index(mask)].item(), values.dtype, [])
                origin.holder, origin.is_remote = holder, is_remote
                origin.is_deliberate = may_be_constant and _is_constant(readable(values))
                added[self._add(origin)] = mask
        if added:
            ledger.assign(values, [*masks.items(), *added.items()])
        in_whole = ledger.origins_in(whole) if added else {}
        for origin, mask in added.items():
            shown, mask = (whole, in_whole[origin]) if origin in in_whole else (values, mask)
            count = evidence.count_bad(shown, mask, "element") + evidence.columns(mask)
            origin.evidence.append(f"{name}, {evidence.layout(shown)}: {count}")

    def _constant(self, operation: Operation, output: Tensor, mask: Tensor) -> Origin:
        site = self._sites.current(operation.schema.name)
        value = output[first_index(mask)].item()
        lines = [f"{evidence.number(value)} is written here as a constant, and nothing removes it"]
        return self._add(Origin(site, value, output.dtype, lines, is_deliberate=True))

    def _fault(
        self,
        operation: Operation,
        output: Tensor,
        mask: Tensor,
        attribution: Attribution,
        huge: HugeInput | None,
    ) -> Origin:
        site = self._sites.current(operation.schema.name)
        noun = "result" if site.phase == "forward" else "gradient"
        value = output[first_index(mask)].item()
        origin = Origin(site, value, output.dtype, [evidence.count_bad(output, mask, noun)])
        origin.is_written_nan = operation.has_constant(math.isnan)
        if site.callsite.function is None:  # a safeops function's intermediates mean nothing
            _describe_operands(origin, operation, mask, self._sites)
        if attribution.constants:
            source = attribution.constants[0]
            file, line, _ = source.site.callsite
            origin.evidence.append(f"the {evidence.number(source.value)} comes from {file}:{line}")
            origin.is_overflow, origin.meets_constant = False, True
        if huge and origin.is_overflow:
            origin.huge_input = huge
            origin.evidence.append(huge.description)
        return self._add(origin)


def _is_real(origin: Origin) -> bool:
    """Whether this may be a fault, unlike a constant or memory that is yet to be filled."""
    is_garbage = leaves_memory_unfilled(origin.site.kernel)
    return not (origin.is_deliberate or origin.is_remote or is_garbage)


def _is_stand_in(origin: Origin) -> bool:
    """Whether a safeops operator wrote this NaN to pass on one that it was given."""
    return origin.is_written_nan and origin.site.callsite.function is not None


def _is_constant(values: Tensor) -> bool:
    """Whether an input is an infinite scalar or an additive mask, rather than data."""
    if values.dim() == 0:
        return bool(values.isinf())
    return bool(((values == 0) | values.isneginf()).all())


def _describe_operands(origin: Origin, operation: Operation, mask: Tensor, sites: Sites) -> None:
    """Add what the operator was given to the evidence, and tell an overflow from an edge."""
    site = origin.site
    if site.phase == "backward" and site.operands and site.operands.are_intact():
        kernel, operands = site.kernel, site.operands
    elif own := operation.operands():
        kernel, operands = operation.schema.name, own
    else:
        origin.is_overflow = not math.isnan(origin.value)
        return
    parts = [part for tensor in tensors_in(operands.values) for part in strided_parts(tensor)]
    at_fault = evidence.operands_at(operands.values, mask) if operands.are_pointwise else None
    if at_fault:
        reading = domains.read(kernel, operands.values, mask, sites.name_of)
        at_edge = reading is not None and reading.excess >= 0
        if reading and reading.excess > 0 and reading.element != first_index(mask):
            # The verdict is about the element that lies furthest outside.
            at_fault = evidence.operands_at(operands.values, mask, reading.element) or at_fault
            count, place = int(mask.sum()), list(reading.element)
            origin.evidence[0] = (
                f"{count} of {mask.numel()} elements are bad; the worst is at {place}"
            )
        origin.evidence[0] += f", from {kernel}({', '.join(map(evidence.number, at_fault))})"
        # A step of some other operator's backward formula says nothing of that one's domain.
        origin.reading = reading if kernel == site.kernel else None
    else:
        at_edge = any(not part.numel() for part in parts)
        if parts:
            origin.evidence.append(f"given {'; '.join(map(evidence.summary, parts[:3]))}")
    # Where only a sum overflows, inf - inf can make the result NaN. So can a cast to float8.
    may_be_nan = origin.dtype.itemsize == 1 or any(
        magnitude(part) > math.sqrt(torch.finfo(part.dtype).max) for part in float_parts(parts)
    )
    origin.is_overflow = not at_edge and (not math.isnan(origin.value) or may_be_nan)
