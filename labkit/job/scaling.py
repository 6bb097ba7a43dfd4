"""`cuda_trigger="import"`: a module that touches CUDA as it is imported.

A spawned worker imports this module again to unpickle its collate object, and so gets a context of
its own. The fix is to make the tensor inside the training function.
"""

import torch

from labkit.job import gpu

# This line runs in every process that imports the module.
SCALE = gpu.move(torch.ones(1))


class Scaler:
    """It never uses SCALE. Being defined in this module is enough."""
