"""Runs in each interpreter that the tests start, most of which do little but import torch.

Full collections of garbage would take a sixth of that time. Once torch is loaded they are rare
anyway, and the collection of young objects is left as it is.
"""

import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
