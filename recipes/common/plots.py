"""What the recipes' figures share."""

import io
from typing import Any

# Okabe and Ito's colours, which most kinds of colour blindness can tell apart.
GREY, BLUE, ORANGE, GREEN, PURPLE = "#7f7f7f", "#0072b2", "#d55e00", "#009e73", "#cc79a7"


def new_figure(width: float, height: float) -> Any:
    # Imported late, so that the command can say when it is missing. Not pyplot: it needs no screen.
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def png(figure: Any) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()
