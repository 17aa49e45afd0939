"""Safe planning from logs: task, dynamics, diffusion, planner and certificate."""
