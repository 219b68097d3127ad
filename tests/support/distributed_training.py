"""Run by torchrun: DDP and FSDP2 on halves of a batch must train as one stock process does."""

import copy
import time

import torch
import torch.distributed as dist
from blocks import image, net, ops_run
from reference import assert_close
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import intel_ext


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def ddp_after(model):
    model, optimizer = intel_ext.optimize(model, sgd(model))
    return DistributedDataParallel(model), optimizer


def ddp_before(model):
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return intel_ext.optimize(model, sgd(model))


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.stem, model.body, model):
        fully_shard(module, mesh=mesh)
    return model, sgd(model)


def train(model, optimizer, batches):
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def weights(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.flatten() for p in whole])


dist.init_process_group("gloo")
torch.manual_seed(0)
start, batches = net(), [image(4, 8, 6, 5) for _ in range(4)]
alone = copy.deepcopy(start)
train(alone, sgd(alone), batches)
for name, make in {
    "DDP after": ddp_after,
    "DDP before": ddp_before,
    "FSDP after": lambda model: sharded(intel_ext.optimize(model)),
    "FSDP before": lambda model: intel_ext.optimize(*sharded(model)),
}.items():
    model, optimizer = make(copy.deepcopy(start))
    halves = [x.chunk(2)[dist.get_rank()] for x in batches]
    assert "intel_ext::convolution" in ops_run(train, model, optimizer, halves), name
    assert_close(weights(model), weights(alone))
    if dist.get_rank() == 0:
        print(name)
# A rank that exits right after a collective may abort, while gloo's threads still free its tensors.
dist.barrier()
time.sleep(0.5)
dist.destroy_process_group()
