"""One of two processes that train a network with a custom operator, beside the same network in plain PyTorch."""

import os
import sys

import torch

import tensorkiln.torch
from tensorkiln import lang


@lang.operator
def gated(x, gain):
    return lang.stage(lambda i, j: gain[j] * x[i, j] * lang.sigmoid(x[i, j]))


OURS = tensorkiln.torch.custom_op(gated, "training::gated")


def plain(x, gain):
    x = x.float()
    return gain * x * x.sigmoid()


class Network(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.activation = torch.nn.Linear(6, 20), torch.nn.Linear(20, 1), activation
        self.gain = torch.nn.Parameter(torch.ones(20))

    def forward(self, x):
        return self.last(self.activation(self.first(x), self.gain))


def train(network, seed, autocast=False):
    """Returns the losses."""
    x = torch.randn(32, 6, generator=torch.Generator().manual_seed(seed))
    optimizer, losses = torch.optim.SGD(network.parameters(), 0.1), []
    for _ in range(15):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = torch.nn.functional.mse_loss(network(x).float(), x[:, :1] * 2 + 1)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    rank, meeting = int(sys.argv[1]), sys.argv[2]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    networks = [torch.nn.parallel.DistributedDataParallel(Network(activation)) for activation in (OURS, plain)]
    for network in networks:
        train(network, seed=rank)
    torch.testing.assert_close(*(network.state_dict() for network in networks), rtol=1e-4, atol=1e-5)
    print(networks[0].module.gain.tolist())
    torch.distributed.destroy_process_group()
