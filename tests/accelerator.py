"""A pretended CUDA card on the CPU, which notes where a real one would make Python wait."""

import sys
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mltrain.core.versions import redispatch

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
READS |= {"__format__", "__repr__", "__array__", "equal", "allclose"}
READS |= {"nonzero", "argwhere", "unique", "unique_consecutive", "bincount", "masked_select"}


def mark(x):
    return vars(x.untyped_storage())


def on_card(x):
    return isinstance(x, Tensor) and mark(x).get("on_card", False)


def caller():
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame


class Card(TorchFunctionMode):
    """Tensors that are sent to `CUDA`, and all that is made of them, say that they are there.

    `waits` counts by function each read, each result whose shape depends on the data, and each
    blocking or unpinned copy. To mix the host's tensors with the card's is an error, as on CUDA.
    """

    def __init__(self):
        self.waits = Counter()

    def wait(self, how, frame):
        self.waits[f"{how} in {frame.f_globals['__name__']}.{frame.f_code.co_name}"] += 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            there = [on_card(x) for x in given]
        name, kwargs, frame = func.__name__, kwargs or {}, caller()
        # torch's C++ would not be fooled.
        inside = frame.f_globals["__name__"].startswith(("torch.", "mltrain.models.deferred"))
        if name == "__get__" and any(there) and not inside:
            said = dict(device=CUDA, is_cpu=False, is_cuda=True).get(func.__self__.__name__)
            if said is not None:
                return said
        if name in ("backward", "grad"):  # Checkpointed blocks run again in there.
            with self:
                return redispatch(func, types, args, kwargs)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name == "pin_memory":
            mark(pinned := args[0].clone())["pinned"] = True
            return pinned

        named = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.device)]
        to_card = CUDA in named or (name == "to" and any(there[1:]))
        to_host = name == "cpu" or (name == "to" and CPU in named and not inside)
        indexes = name in ("__getitem__", "__setitem__")
        if any(there) and (name in READS or to_host):
            self.wait(name, frame)
        elif indexes and there[0]:
            index = [x for x in tree_leaves(args[1]) if isinstance(x, Tensor)]
            if any(x.dtype == torch.bool or not on_card(x) for x in index):
                self.wait("indexing", frame)
        elif to_card and name in ("to", "tensor", "as_tensor") and not on_card(args[0]):
            if not (kwargs.get("non_blocking") and mark(args[0]).get("pinned")):
                self.wait("copy", frame)
        elif any(there) and not inside and name not in ("to", "copy_", "__set__"):
            assert all(on or not x.ndim for x, on in zip(given, there, strict=True)), (name, frame)

        if CUDA in named:
            args, kwargs = tree_map_only(torch.device, lambda _: CPU, (args, kwargs))
        result = func(*args, **kwargs)
        if name in ("to", "cpu", "as_tensor") and given and (to_host if there[0] else to_card):
            result = result.clone()
        if (to_card or any(there)) and not to_host and name != "copy_":
            with torch._C.DisableTorchFunctionSubclass():
                for x in tree_leaves(result):
                    if isinstance(x, Tensor):
                        mark(x)["on_card"] = True
        return result


def varlen_reference(q, k, v, q_bounds, k_bounds, max_q, max_k, scale, window_size=(-1, -1)):
    """What flash attention computes, in fp32. The last query lines up with the last key."""
    assert q_bounds.dtype == k_bounds.dtype == torch.int32 and q.shape[2] % 8 == 0
    assert q.dtype == k.dtype == v.dtype and q.shape[1:] == k.shape[1:] == v.shape[1:]
    with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
        n_q, n_k, found = q_bounds.diff().tolist(), k_bounds.diff().tolist(), []
        assert max(n_q) <= max_q and max(n_k) <= max_k
        for parts in zip(q.split(n_q), k.split(n_k), v.split(n_k), strict=True):
            rows, keys = len(parts[0]), len(parts[1])
            ahead = torch.arange(keys) - torch.arange(keys - rows, keys)[:, None]
            left, right = (keys if size < 0 else size for size in window_size)
            seen, parts = (ahead >= -left) & (ahead <= right), [x.transpose(0, 1) for x in parts]
            found.append(
                F.scaled_dot_product_attention(*map(Tensor.float, parts), seen, scale=scale)
            )
        result = torch.cat(found, 1).transpose(0, 1).to(q.dtype)
    mark(result)["on_card"] = on_card(q)
    return result


@contextmanager
def card(monkeypatch, gigabytes=16):
    """A block in which learners train on a `Card`."""
    memory = SimpleNamespace(total_memory=gigabytes * 2**30)
    with monkeypatch.context() as patch, Card() as pretended:
        patch.setattr("fastai.torch_core.default_device", lambda: CUDA)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: memory)
        yield pretended
