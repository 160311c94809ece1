"""All that is particular to one of our games, above its rules in ``sb3_lab_envs``."""
