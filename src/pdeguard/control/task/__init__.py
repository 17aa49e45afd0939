"""What is asked: the objective, the limits and what the actuators can do."""
