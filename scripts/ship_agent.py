"""Put a finished run's agent into the package, as what ``sb3_lab.pretrained`` returns for its environment."""

import argparse
import shutil
from pathlib import Path

from sb3_lab.config.document import to_yaml
from sb3_lab.config.saved import read_config
from sb3_lab.runs.directory.loading import AGENTS, load
from sb3_lab.runs.directory.record import read_record
from sb3_lab.runs.directory.run_directory import RunDirectory, format_directory_name
from sb3_lab.storage.atomic import write_text

_LEFTOVERS = ("_last_obs", "_last_original_obs", "_last_episode_starts", "ep_info_buffer", "ep_success_buffer")


def ship(run: Path, agents: Path = AGENTS, best: bool = False) -> RunDirectory:
    source = RunDirectory.existing(run)
    agent = load(run, best)
    shipped = RunDirectory(agents / format_directory_name(read_config(source.config).env))
    agent.save(shipped.final_model, exclude=_LEFTOVERS, for_playing=True)
    shutil.copyfile(source.config, shipped.config)
    record = read_record(source).model_dump(include={"command", "later_commands", "seed", "versions"})
    taken = {"model": "best" if best else "final", "timesteps": agent.num_timesteps}
    write_text(shipped.path / "provenance.yml", to_yaml(record | taken))
    return shipped


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--best", action="store_true", help="ship the best model instead of the final one")
    args = parser.parse_args()
    directory = ship(args.run, best=args.best)
    print(f"{directory}: {directory.final_model.stat().st_size / 1e6:.2f} MB")
