"""A system call of 14 s in native code that keeps the GIL. Right: it is not cut short."""

import ctypes

from torch.utils.data import DataLoader

list(DataLoader(range(400), batch_size=8))
print(ctypes.PyDLL(None).poll(None, 0, 14_000))
