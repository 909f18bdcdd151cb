"""Write a failing step to a file that `torch.load(weights_only=True)` opens."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from ..rerun.state import RandomState
from ..torch_internals import is_sharded, storage_of, strided_parts, uncompiled, unobserved
from .inquiry import Fault, Inquiry
from .playback import Playback
from .ranks import Ranks
from .record import Entry, Kept, Record, Result, Source
from .replay import replay

# These pick a batch out of the data, or move it.
_SELECTIONS = {"__getitem__", "index_select", "split", "chunk", "unbind", "to", "cuda"}


def save_step(path: Path, fault: Fault, inquiry: Inquiry) -> str:
    """Returns a line that says where the file is, or why there is none."""
    if Ranks.exist():
        path = path.with_stem(f"{path.stem}-{dist.get_rank()}")
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with inquiry.record.buffers.rewound():
            contents = _contents(fault, inquiry)
        with unfinished.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except (OSError, RuntimeError, MemoryError) as error:
        return f"safeops: the step could not be saved in {path}: {error}"
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()
    return f"safeops: the step is saved in {path}, for torch.load"


def _contents(fault: Fault, inquiry: Inquiry) -> dict[str, Any]:
    modules: dict[str, dict[str, Tensor]] = {}
    storages = set()
    for model in inquiry.sites.models():
        if is_sharded(model) and not inquiry.has_all_ranks():
            continue  # its `state_dict` may wait for the others
        state = {k: v for k, v in _bare(model).state_dict().items() if isinstance(v, Tensor)}
        storages |= {storage_of(tensor)[0] for tensor in (*model.parameters(), *model.buffers())}
        names = [name.partition(" ")[0] for name, v in inquiry.variables.items() if v is model]
        name = names[-1] if names and names[-1] != "self" else type(_bare(model)).__name__
        if state:
            name += f" {len(modules)}" * (name in modules)
            modules[name] = {key: _portable(tensor) for key, tensor in state.items()}
    inputs = _inputs(fault.seeds, inquiry.record, storages)
    entries = Playback(inquiry.record, {}, fault.seeds).entries
    states = [entry.random_state for entry in entries if entry.module and entry.random_state]
    of_torch = (states[0] if states else RandomState()).of_torch
    devices = {p.device for module in inquiry.modules() for p in module.parameters()}
    used = [
        state for device, state in of_torch.items() if device in devices or device.type == "cpu"
    ]
    return {
        "format": 1,
        "report": str(fault.report),
        "step": inquiry.step,
        "random_state": used[-1],  # an accelerator's comes after the CPU's
        "inputs": inputs,
        "modules": modules,
    }


def _inputs(seeds: list[Entry], record: Record, left_out: set[int]) -> list[Tensor]:
    """Copies of those that can still be had, and whose storages aren't `left_out`."""
    found: list[Tensor] = []

    def fetch(source: Source) -> list[Tensor]:
        (tensor,) = Playback(record, {}, results=[source]).run()
        if storage_of(tensor)[0] not in left_out:
            found.append(_portable(tensor))
        return []

    for source in _data_of(seeds, record):
        replay(functools.partial(fetch, source))
    return found


def _data_of(seeds: list[Entry], record: Record) -> list[Source]:
    """What the modules were given and the loss read, in the order in which that was first used."""
    found: dict[Source, None] = {}
    reached = set(seeds)
    for entry in (entry for entry in reversed(record.entries) if entry in reached):
        for source in reversed(entry.reads):
            if isinstance(source, Result):
                maker = source.entry
                picks = maker.writes or getattr(maker.func, "__name__", "") in _SELECTIONS
                if maker.needs_grad or not (entry.module or picks or not maker.reads):
                    reached.add(maker)
                    continue
            if isinstance(source, Kept | Result):
                found.pop(source, None)
                found[source] = None
    return list(reversed(found))


def _bare(model: Module) -> Module:
    """Without the wrappers that put a prefix on every key."""
    model = uncompiled(model)
    return (
        _bare(model.module) if isinstance(model, DataParallel | DistributedDataParallel) else model
    )


def _portable(tensor: Tensor) -> Tensor:
    """A plain copy on the CPU: of this rank's shard, and not of all that it is a view of."""
    with unobserved():
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        tensor = next(iter(strided_parts(tensor)), tensor) if is_wrapper else tensor
        return tensor.detach().to("cpu", copy=True)
