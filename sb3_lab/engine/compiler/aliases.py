"""Tensors that have a storage object of their own over a part of another tensor's memory.

pickle writes, and ``share_memory_`` moves, a tensor's whole storage. An alias limits both to its own elements.
"""

from torch import Tensor, UntypedStorage


def make_alias(view: Tensor) -> Tensor:
    """Return a tensor over the memory of the contiguous ``view``. Its storage keeps that memory alive."""
    base, start = view.untyped_storage(), int(view.storage_offset()) * view.element_size()
    storage = base[start : start + view.nbytes]
    storage.aliased_storage = base, start
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def get_base_storage(tensor: Tensor) -> tuple[UntypedStorage, int]:
    """Return the storage that owns the memory of ``tensor``, and the tensor's offset in it, in elements."""
    storage = tensor.untyped_storage()
    base, start = getattr(storage, "aliased_storage", (storage, 0))
    if storage.data_ptr() != base.data_ptr() + start:  # it has moved, and owns its memory now
        base, start = storage, 0
    return base, start // tensor.element_size() + int(tensor.storage_offset())
