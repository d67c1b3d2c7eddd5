"""Ways to hold the Gauss-Newton matrix. Each registers its name when it is imported here."""

from .base import Account, BlockPosterior, Structure, named
from .diagonal import Diagonal as Diagonal
from .full import Full as Full
from .gram import Gram as Gram
from .kronecker import Kronecker as Kronecker
from .unitwise import Unitwise as Unitwise

__all__ = ["Account", "BlockPosterior", "Structure", "named"]
