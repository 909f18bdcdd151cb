"""Two ranks train under `detect`, and only one meets a fault. Saves what each of them saw."""

import contextlib
import datetime
import itertools
import json
import multiprocessing
import sys

import torch
import torch._dynamo  # before the fork, so that it is imported once
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import safeops as so
from safeops._diagnose.loop import ranks

BAD_STEP, BAD_RANK = 2, 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.gain = nn.Parameter(torch.ones(2))
        self.calls = 0

    def forward(self, x, fault):
        self.calls += 1
        if fault == "state" and self.calls > BAD_STEP + 1:
            raise KeyError("only a replay comes here, and leaves the other rank alone")
        loss = self.norm(self.body(x)).square().mean()
        if fault == "buffer":
            self.norm.running_var.data.div_(0)
        if fault in ("loss", "state"):  # and no gradient
            loss = loss + torch.zeros(()).log()
        if fault == "gradient":  # of one element, which lies in the other rank's shard
            loss = loss + (self.gain[0] * 0).sqrt()
        return loss + self.gain.sum()


def train(wrapper, fault, context, steps=range(4)):
    torch.manual_seed(0)
    model = Model()
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    else:
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model.body, mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer, seen = torch.optim.Adam(model.parameters()), None
    try:
        with context:
            for step in steps:
                torch.manual_seed(step + 10 * dist.get_rank())
                optimizer.zero_grad()
                is_bad = (step, dist.get_rank()) == (BAD_STEP, BAD_RANK)
                model(torch.randn(3, 4), fault if is_bad else None).backward()
                if fault != "gradient":  # clipping would spread it to both shards
                    nn.utils.clip_grad_norm_(model.parameters(), 1e3)
                optimizer.step()
    except so.NonFiniteError as error:
        report = error.report
        seen = {"step": report.step, "op": report.op, "verified": report.verified}
        seen["text"] = str(error)
    parts = [getattr(t, "_local_tensor", t) for t in model.state_dict().values()]
    values = torch.cat([part.flatten() for part in parts])
    return {"report": seen, "finite": bool(values.isfinite().all()), "values": values.tolist()}


def work(rank, directory):
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # new memory then always holds NaN, not by chance
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, 2, rank)
    results = {}
    for wrapper in "ddp", "fsdp":
        for fault, trace_from in itertools.product((None, "loss", "gradient"), (0, None)):
            results[f"{wrapper} {fault} {trace_from}"] = train(
                wrapper, fault, so.detect(trace_from)
            )
        skipping = so.detect(on_fault="skip", save=f"{directory}/{wrapper}.pt")
        results[f"{wrapper} skipped"] = train(wrapper, "gradient", skipping)
        results[f"{wrapper} buffer"] = train(wrapper, "buffer", so.detect(on_fault="skip"))
        results[f"{wrapper} without"] = train(wrapper, None, contextlib.nullcontext(), (0, 1, 3))
        results[f"{wrapper} state"] = train(wrapper, "state", so.detect())
    ranks._ROLL_CALL_SECONDS = 0.1
    results["alone"] = train("ddp", None, contextlib.nullcontext() if rank else so.detect())
    with open(f"{directory}/{rank}.json", "w") as file:
        json.dump(results, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=work, args=(rank, sys.argv[1])) for rank in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))
