"""Two ranks train under `detect`, and only one meets a fault. Saves what each of them saw."""

import contextlib
import datetime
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
from safeops._diagnose import ranks

BAD_STEP, BAD_RANK = 2, 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.ones(2))

    def forward(self, x, fault):
        loss = self.body(x).square().mean()
        if fault == "loss":  # and no gradient
            loss = loss + torch.zeros(()).log()
        if fault == "gradient":  # of one element, which lies in the other rank's shard
            loss = loss + (self.gain[0] * 0).sqrt()
        return loss + self.gain.sum()


def train(wrapper, fault, context):
    torch.manual_seed(0)
    model = Model()
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer, seen = torch.optim.Adam(model.parameters()), None
    try:
        with context:
            for step in range(4):
                optimizer.zero_grad()
                is_bad = (step, dist.get_rank()) == (BAD_STEP, BAD_RANK)
                model(torch.randn(3, 4), fault if is_bad else None).backward()
                if fault != "gradient":  # clipping would spread it to both shards
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
    except so.NonFiniteError as error:
        seen = {"step": error.report.step, "op": error.report.op, "text": str(error)}
    parts = [p.to_local() if wrapper == "fsdp" else p for p in model.parameters()]
    return {"report": seen, "finite": all(bool(part.isfinite().all()) for part in parts)}


def work(rank, directory):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, 2, rank)
    results = {
        f"{wrapper} {fault} {trace_from}": train(wrapper, fault, so.detect(trace_from))
        for wrapper in ("ddp", "fsdp")
        for fault in (None, "loss", "gradient")
        for trace_from in (0, None)
    }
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
