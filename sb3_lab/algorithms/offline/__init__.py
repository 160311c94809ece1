"""Learning from a dataset with the ordinary off-policy learners, and estimating a policy's return from one."""
