"""Edge detection with HED, on BSDS500 or synthetic scenes, and the BSDS500 benchmark."""

from deepsup.recipes.edges._data import EdgeData
from deepsup.recipes.edges._metric import BoundaryF, RelaxedF
from deepsup.recipes.edges._module import EdgeModule
from deepsup.recipes.edges._network import HED

__all__ = ["HED", "BoundaryF", "EdgeData", "EdgeModule", "RelaxedF"]
