"""Triton's interpreter as all tests have it: stricter, and quicker."""

import random
from itertools import product

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter


def amend(patch):
    _allow_runtime_ranges(patch)
    _patch_once_a_launch(patch)
    _shuffle_programs(patch)
    _check_bounds(patch)


def _shuffle_programs(patch):
    """A GPU runs them in any order."""
    builder, order = interpreter.InterpreterBuilder, []
    set_grid_dim, set_grid_idx = builder.set_grid_dim, builder.set_grid_idx

    def shuffled_grid(self, *sizes):
        order[:] = product(*map(range, sizes))
        random.Random(0).shuffle(order)
        set_grid_dim(self, *sizes)

    patch.setattr(builder, "set_grid_dim", shuffled_grid)
    patch.setattr(builder, "set_grid_idx", lambda self, *_: set_grid_idx(self, *order.pop()))


def _extent(x):
    """From a tensor's first byte to past its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _check_bounds(patch):
    """Every load and store must lie within a tensor that the kernel was given."""
    builder, launch, extents = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__, []

    def noting_extents(self, *args, **kwargs):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.numel()]
        extents[:] = np.array(list(map(_extent, tensors)), dtype=np.uint64).T
        return launch(self, *args, **kwargs)

    def checked(access, mask_index):
        def run(self, *args, **kwargs):
            pointers, mask = np.broadcast_arrays(args[0].data, args[mask_index].data)
            addresses, (starts, ends) = pointers[mask.astype(bool)][:, None], extents
            is_in_one = addresses.size == 0 or ((starts <= addresses.min()) & (addresses.max() < ends)).any()
            if not is_in_one and not ((starts <= addresses) & (addresses < ends)).any(1).all():
                raise IndexError("A kernel went outside its tensors.")
            return access(self, *args, **kwargs)

        return run

    patch.setattr(interpreter.GridExecutor, "__call__", noting_extents)
    patch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, mask_index=1))
    patch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, mask_index=2))


def _allow_runtime_ranges(patch):
    """In range(), Triton 3.6's interpreter takes int() of a one-element array, which NumPy 2.4 refuses."""
    original = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)


def _patch_once_a_launch(patch):
    """The interpreter spends half its time patching triton.language again on every call of a helper."""
    launch, patch_language, done = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def fresh_launch(*args, **kwargs):
        done.clear()
        return launch(*args, **kwargs)

    def patch_if_new(function):
        if function.__module__ in done:
            return None
        done.add(function.__module__)
        return patch_language(function)

    patch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)
    patch.setattr(interpreter, "_patch_lang", patch_if_new)
