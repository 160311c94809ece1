"""Training a run on a cluster, and copying its directory back."""

import dataclasses
import functools
import shutil
from collections.abc import Callable
from pathlib import Path

from sb3_lab.runs.cluster.workspace import get_relative_path, read_files, restore_client_paths, write_files
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.storage.atomic import atomic_write
from sb3_lab.studies.comparison.variant_runs import VariantRuns
from sb3_lab.studies.workers import run_on_worker

type Train = Callable[[VariantRuns, int], str]


def train_remotely(train: Train, runs: VariantRuns, seed: int) -> str:
    """Return ``train(runs, seed)`` from a worker. An unfinished run is uploaded, and resumed there."""
    existing, variant = runs.folders().get(seed), runs.variant
    uploads = list(existing.path.glob("[!.]*")) if existing else []
    if start := variant.start:
        uploads += [start.file, RunDirectory(start.file.parent).config]
        variant = dataclasses.replace(variant, start=dataclasses.replace(start, file=get_relative_path(start.file)))
    remote = dataclasses.replace(runs, variant=variant, path=get_relative_path(runs.path))
    message, remote_name, files = run_on_worker(
        functools.partial(_train_and_read, train, remote, seed, read_files(uploads))
    )
    directory = existing or RunDirectory.claim(runs.path, variant.config.algo, variant.config.env)
    # The recorded command names the directory, whose number differs here.
    for separator in ("/", r"\\"):  # as JSON writes them
        remote_part, local_part = (
            f"{separator}{name}{separator}".encode() for name in (remote_name, directory.path.name)
        )
        files[directory.record.name] = files[directory.record.name].replace(remote_part, local_part)
    # run.json marks a run as finished, and config.yml marks a directory as a run.
    for name in sorted(files, key=lambda name: (name == directory.config.name, name == directory.record.name)):
        with atomic_write(directory.path / Path(name).name) as file:
            file.write(files[name])
    if directory.checkpoint.name not in files:
        directory.checkpoint.unlink(missing_ok=True)
    return message


def _train_and_read(
    train: Train, runs: VariantRuns, seed: int, uploads: dict[str, bytes]
) -> tuple[str, str, dict[str, bytes]]:
    write_files(uploads)
    message, directory = train(runs, seed), runs.folders()[seed]
    files = {path.name: path.read_bytes() for path in directory.path.glob("[!.]*") if path.is_file()}
    for name in (directory.config.name, directory.record.name):
        files[name] = restore_client_paths(files[name])
    shutil.rmtree(directory)
    return message, directory.path.name, files
