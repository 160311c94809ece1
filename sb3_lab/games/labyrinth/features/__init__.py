"""What `LabyrinthPolicy` is told about a move. Only the mover's own shift is ever applied to the board."""
