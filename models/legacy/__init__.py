"""Model classes of format version 1, which are loaded but never trained.

Only `Model.load` imports this package. Importing it registers the tags of all its classes.
"""

from . import blend, blocks, column_blocks, encoder

__all__ = ["blend", "blocks", "column_blocks", "encoder"]
