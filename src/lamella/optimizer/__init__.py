"""Rewrites that hold for every back end."""

from lamella.graph import Network
from lamella.optimizer.constants import fold_constants
from lamella.optimizer.duplicates import merge_duplicates
from lamella.optimizer.rewrite import Rewriter

__all__ = ["optimize"]


def optimize(network: Network, *, fusion: bool = True) -> None:
    """Simplify a network in place."""
    rewriter = Rewriter(network)
    network.ordered()
    network.remove_unused()
    rewriter.sweep(fold_constants)
    merge_duplicates(rewriter)
