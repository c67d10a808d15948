"""In a checkout, this module is the eval.py beside the package. The wheel has that file itself in this place."""

from eval import *  # noqa: F403  (on import, that file takes this module's name)
