"""The library's one search of the heap, for the modules that hold given parameters.

A sampler is given parameters alone, and must know whether DDP holds them, or replicas drift apart
unseen. Its warnings of padding rows and of shared noise need their modules too. torch has no public
way from a parameter to either:

- A parameter refers to no module, and DDP's hooks on it live in C++.
- Trainers wrap the model out of the user's sight, so the user cannot pass the wrapper.
- Asking the other ranks would hang whenever they are not running a sampler too.
- torch's global module hooks would act on every model in the process, and miss all that were built
  before this library was imported.

The search takes about 0.1 s. It is made only with several ranks, or to confirm a warning.
"""

import gc
from typing import Any

from torch import Tensor, nn


def modules_that_may_hold(params: set[Tensor]) -> list[nn.Module]:
    """Every module that holds one of ``params``, among others."""
    # isinstance would ask each object for its __class__, which proxies answer with side effects.
    return [each for each in _objects_newer_than(params) if issubclass(type(each), nn.Module)]


def _objects_newer_than(params: set[Tensor]) -> list[Any]:
    """At least those. Training scripts call ``gc.freeze``, which hides all that exist by then."""
    if not gc.get_freeze_count() or not set(map(id, params)).difference(map(id, gc.get_objects())):
        return gc.get_objects()
    gc.collect()  # Or freezing again would keep the present garbage for good.
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return objects
