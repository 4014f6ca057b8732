"""One rank under torchrun: checks that DDP and FSDP2 give the gradients of a single process."""

import copy

import torch
import torch.distributed as dist
from networks import EveryLayer, assert_all_close, loss_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import aa_kernels as aa


def with_ddp(model):
    return DistributedDataParallel(model)


def with_fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in (model[1], model[2].before, model[2].power, model):
        fully_shard(layer, mesh=mesh)
    return model


def gradients_of_two_steps(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for x in batches:
        optimiser.zero_grad()
        loss_of(model(x)).backward()
        optimiser.step()
    grads = [parameter.grad for parameter in model.parameters()]
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 3, 3, 2, 1), EveryLayer())
    model = aa.antialias(model, include="1").double()
    batches = torch.randn(2, 4, 3, 30, 34, dtype=torch.float64)
    expected = gradients_of_two_steps(copy.deepcopy(model), batches)
    share = batches.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
    for wrap in (with_ddp, with_fsdp):
        assert_all_close(gradients_of_two_steps(wrap(copy.deepcopy(model)), share), expected, 1e-10)
        print(f"{wrap.__name__} agrees on rank {dist.get_rank()}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
