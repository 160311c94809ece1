"""The base classes of the SB3 drop-ins, and the algorithms that SB3 has no package for."""
