"""Optimizers over DTensor parameters, on two processes, beside the same steps on whole tensors."""

import copy

import torch
from torch import distributed, nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from truetune.optim.optimizers import build_optimizer
from truetune.settings import Settings

# Uneven rows as under FSDP, columns as under tensor parallelism, stacked experts, and what stays whole.
LAYOUT = {
    "rows": ((7, 4), 0),
    "columns": ((4, 6), 1),
    "experts": ((3, 4, 6), 2),
    "bias": ((5,), 0),
    "whole": ((4, 4), None),
}


def compare(rank, rendezvous):
    distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def placed(name, tensor):
        dimension = LAYOUT[name][1]
        return tensor.clone() if dimension is None else distribute_tensor(tensor.clone(), mesh, [Shard(dimension)])

    torch.manual_seed(0)
    for optim in ("muon", "adamw"):
        whole = nn.ParameterDict({name: torch.randn(shape) for name, (shape, _) in LAYOUT.items()})
        sharded = nn.ParameterDict({name: placed(name, value.detach()) for name, value in whole.items()})
        start, settings = copy.deepcopy(whole), Settings(optim=optim, learning_rate=0.1, weight_decay=0.1)
        optimizers = [build_optimizer(model, settings, "cpu") for model in (whole, sharded)]
        for _ in range(2):
            for name, parameter in whole.items():
                parameter.grad = torch.randn_like(parameter)
                sharded[name].grad = placed(name, parameter.grad)
            for optimizer in optimizers:
                optimizer.step()
        for name, value in sharded.items():
            torch.testing.assert_close(value if name == "whole" else value.full_tensor(), whole[name])
            assert not torch.allclose(whole[name], start[name])
    distributed.destroy_process_group()


def test_sharded_updates_equal_whole_ones(tmp_path):
    torch.multiprocessing.spawn(compare, (tmp_path / "rendezvous",), nprocs=2)
