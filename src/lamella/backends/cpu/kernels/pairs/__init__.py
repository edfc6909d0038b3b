"""Winograd's inner product, for cores whose adders work beside their multiply-add units.

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two terms belong to a row alone and to a column alone, so a pair of products costs two
additions and one multiply-add. A step takes one such pair and one plain product, and so keeps both
kinds of unit busy: three products in the time of two.

Adding a to b keeps the digits of both only if they are about the same size. Powers of two, which
round nothing, therefore *balance* each column of weights, each place in the depth, and each row.
"""

from lamella.backends.cpu.kernels.pairs.choice import choose
from lamella.backends.cpu.kernels.pairs.rows import PairedRows, balance_rows

__all__ = ["PairedRows", "balance_rows", "choose"]
