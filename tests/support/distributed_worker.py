"""One rank under torchrun: checks that DDP and FSDP2 give the gradients of a single process."""

import copy

import torch
import torch.distributed as dist
from networks import EveryLayer, assert_all_close, loss_of
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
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


def unconverted():
    return nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 3, 3, 2, 1), EveryLayer()).double()


def assert_checkpoints_keep_the_record(wrapped, x):
    whole = StateDictOptions(full_state_dict=True)
    state = get_model_state_dict(wrapped, options=whole)
    restored = aa.restore(unconverted(), state)
    set_model_state_dict(wrapped, state, options=whole)
    assert_all_close([restored(x)], [wrapped(x)], 1e-10)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = aa.antialias(unconverted(), include="1", placement="after")
    batches = torch.randn(2, 4, 3, 30, 34, dtype=torch.float64)
    expected = gradients_of_two_steps(copy.deepcopy(model), batches)
    share = batches.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
    for wrap in (with_ddp, with_fsdp):
        wrapped = wrap(copy.deepcopy(model))
        assert_all_close(gradients_of_two_steps(wrapped, share), expected, 1e-10)
        assert_checkpoints_keep_the_record(wrapped, batches[0])
        print(f"{wrap.__name__} agrees on rank {dist.get_rank()}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
