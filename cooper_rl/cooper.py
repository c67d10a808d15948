"""In a checkout, this module is the cooper.py beside the package. The wheel has that file itself in this place."""

from cooper import *  # noqa: F403  (on import, that file takes this module's name)
