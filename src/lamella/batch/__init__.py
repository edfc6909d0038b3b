"""Running a model over many files, in this process or on a Dask cluster."""

from lamella.batch.job import Summary, run

__all__ = ["Summary", "run"]
