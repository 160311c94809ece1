"""Applied control tasks, each with a conventional controller. Importing this package registers them under `user/`.

docs/explanation/scores.md has the commands and the scores.
"""

import gymnasium as gym

TASKS = {
    "Reactor": ("reactor:Reactor", 200, {}),
    "ReactorYield": ("reactor:Reactor", 200, {"maximize_yield": True}),
    "Servo": ("servo:Servo", 100, {}),
    "ServoHiddenVelocity": ("servo:Servo", 100, {"hide_velocity": True}),
    "ServoDelayed": ("servo:Servo", 100, {"delay_steps": 5}),
    "CueRecall": ("cue_recall:CueRecall", None, {}),
    "HeatingPlant": ("heating:HeatingPlant", 96, {}),
    "Dispatch": ("dispatch:Dispatch", 100, {}),
    "Carry": ("carry:Carry", 50, {}),
    "Battery": ("battery:Battery", 168, {}),
    "CentralizedCoverage": ("coverage:CentralizedCoverage", 25, {}),
}
for name, (entry_point, max_episode_steps, kwargs) in TASKS.items():
    gym.register(f"user/{name}-v0", f"{__name__}.{entry_point}", max_episode_steps=max_episode_steps, kwargs=kwargs)
gym.register("user/ServoVector-v0", vector_entry_point=f"{__name__}.servo:ServoVector", max_episode_steps=100)
