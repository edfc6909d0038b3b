"""3x3 convolution by Winograd's minimal filtering, F(2x2) and F(4x4).

The image is cut into square tiles of outputs. A tile's inputs and the weights are each transformed
to a square of (size + 2)^2 points. There, convolution is one matrix product for each point, with
4 or 2.25 times fewer multiplications in all, and a last transform gives the outputs.

On 8-bit codes the result is exact. The transformed codes and weights fit 16 bits, sums may wrap,
and the fractions of the weights' transform become one division at the end.
"""

from lamella.backends.cpu.kernels.winograd.choice import choose
from lamella.backends.cpu.kernels.winograd.kernel import Winograd

__all__ = ["Winograd", "choose"]
