"""A whole comparison on a pretended device, which finds any tensor that is left behind on the CPU."""

import pytest
import torch
from samples import KINDS, compare_sample, other_trees
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import backthrough as bt
from backthrough.compare.fitter import Fitter
from backthrough.runs import FitKey, RunFolder

ELSEWHERE = torch.device("cpu", 1)
MAY_MIX = {
    "__getitem__",
    "__setitem__",
    "copy_",
    "_has_compatible_shallow_copy_type",
    "grad",
    "backward",
    "__set__",
}


def away(tensor):
    return getattr(tensor, "away", False)


class PretendedDevice(TorchFunctionMode):
    """Tensors hold their data on the CPU, and a mark says which of them count as being elsewhere."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        given = tree_leaves((args, kwargs))
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        devices = [each for each in given if isinstance(each, torch.device)]
        devices += [torch.device(each) for each in given if isinstance(each, str) and each == "cpu"]
        if func == torch.Tensor.is_cpu.__get__:
            return not away(args[0])
        if func == torch.Tensor.device.__get__ and away(args[0]):
            return ELSEWHERE
        if name == "numpy" and away(args[0]):
            raise TypeError("A tensor on the other device was read as an array.")
        moves = bool(devices) or name in ("cpu", "to")
        if not moves and name not in MAY_MIX and len({away(each) for each in tensors if each.dim()}) > 1:
            raise RuntimeError(f"{name} was given tensors on two devices.")
        if name == "__getitem__" and not away(args[0]) and any(map(away, tensors)):
            raise RuntimeError("A tensor on the CPU was indexed by one on the other device.")
        result = func(*args, **kwargs)
        if moves:
            there = ELSEWHERE in devices if devices or name == "cpu" else away(tensors[-1])
            if tensors and result is tensors[0] and away(result) != there:
                result = result.clone()
        else:
            there = away(args[0]) if name == "copy_" else any(map(away, tensors))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                each.away = there
        return result


@pytest.mark.slow
@pytest.mark.parametrize(("task", "other"), [*((task, False) for task in KINDS), ("trees", True)])
def test_no_tensor_is_left_behind(task, other, tmp_path, monkeypatch):
    new_model, train = Fitter._new_model, Fitter._train

    def moved(*arguments):
        model = new_model(*arguments)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.away = True
        return model

    def train_elsewhere(*arguments):
        with monkeypatch.context() as patch, bt.reference(), PretendedDevice():
            patch.setattr(Fitter, "_new_model", moved)
            return train(*arguments)

    monkeypatch.setattr(Fitter, "_train", train_elsewhere)
    options = {"cells": "gru"} | ({"windows": 32} if task == "series" else {})
    if other:
        options = other_trees(tmp_path) | {"cells": "gru,child-sum"}
    run = compare_sample(task, tmp_path / "run", epochs=1, **options)
    fit = RunFolder(run.path).read_fit(FitKey("gru", 0, 0))[0]
    assert fit.outcome.test and (task == "trees" or fit.flow["loss"])
