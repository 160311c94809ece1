"""Between an environment's own spaces and the few that SB3's policies and buffers take, for every algorithm."""
