"""The samplers' one walk up the stack, to see whether ``GradScaler`` is calling ``step``.

The scaler unscales the gradients and then calls ``step``, where a closure would make scaled ones
again. It leaves no public sign on the optimizer or its gradients. torch tells an optimizer of the
scale only if it sets a private flag, and then leaves the unscaling and skipping to it.
"""

import inspect

import torch


def refuse_scaled_closure() -> None:
    """``GradScaler.step`` refuses ``closure=``, but lets a positional one through."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is torch.GradScaler.step.__code__ and frame.f_locals["self"].is_enabled():
            raise TypeError(
                "GradScaler cannot unscale the gradients that a closure makes, so the chain would "
                "be thousands of times too cold. Call scaler.scale(loss).backward(), and then "
                "scaler.step(sampler) with no closure; or use bfloat16, which needs no scaler."
            )
        frame = frame.f_back
