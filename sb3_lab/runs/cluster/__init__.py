"""Running jobs on a Dask cluster that shares no file system with this process."""
