"""Our layers under DistributedDataParallel. Each of the two processes runs this file as a script."""

import os
import runpy
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import backthrough as bt

pytestmark = pytest.mark.slow


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop_in = bt.nn.LSTM(7, 7, batch_first=True, bidirectional=True)
        self.own = bt.nn.Recurrent("gru-cho", 7, 7, batch_first=True)

    def forward(self, x):
        ahead, back = self.drop_in(x)[0].chunk(2, dim=-1)
        return self.own(ahead + back)[0]


def descend(model, share):
    """Three steps on a share of one batch. Each step needs the one before to have been synchronised."""
    x, y = torch.randn(2, 8, 5, 7, generator=torch.Generator().manual_seed(0))[:, share]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


def replica(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2))
    torch.manual_seed(rank)  # the second must be given the first's weights
    model = Model()
    descend(nn.parallel.DistributedDataParallel(model), slice(rank, None, 2))
    torch.save({"weights": model.state_dict(), "path": model.own.explain()}, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="PyTorch was built without torch.distributed")
def test_two_processes_train_as_one_does_on_the_whole_batch(processes, tmp_path):
    torch.manual_seed(0)
    whole = Model()
    descend(whole, slice(None))

    jobs = [{"job": (rank, tmp_path)} for rank in (0, 1)]
    replicas = [processes.Process(target=runpy.run_path, args=(__file__, job, "replica")) for job in jobs]
    for process in replicas:
        process.start()
    for process in replicas:
        process.join()
    assert [process.exitcode for process in replicas] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert first["path"] == whole.own.explain() and not first["path"].startswith("Reference")
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["weights"], whole.state_dict())


if __name__ == "replica":
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    replica(*globals()["job"])
