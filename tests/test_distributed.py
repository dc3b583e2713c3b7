"""DistributedDataParallel and FSDP2, as two gloo processes on the emulator."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gpuconv
from tests.model_cases import SmallNet, assert_close, images, only_our_kernels, twins

RANKS = 2


def sharded(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for part in model.features[0], model:
        fully_shard(part, mesh=mesh)
    return model


def train_beside_one_process(wrap, rank):
    torch.manual_seed(0)
    model, reference = twins(SmallNet(), "cpu")
    parallel = wrap(model)
    optimisers = [torch.optim.SGD(net.parameters(), 0.5) for net in (parallel, reference)]
    for x in images(RANKS), images(RANKS):
        with only_our_kernels():
            loss = parallel(x[rank, None]).mean()
        with only_our_kernels():
            loss.backward()
        reference(x).mean().backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    weights = [weight.full_tensor() if wrap is sharded else weight for weight in model.parameters()]
    assert_close(weights, list(reference.parameters()))


def worker(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rendezvous, timedelta(minutes=5), RANKS, rank)
    with gpuconv.emulate():
        for wrap in torch.nn.parallel.DistributedDataParallel, sharded:
            train_beside_one_process(wrap, rank)
    dist.destroy_process_group()


def test_two_processes_train_as_one_does_on_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(worker, ((tmp_path / "rendezvous").as_uri(),), RANKS)
