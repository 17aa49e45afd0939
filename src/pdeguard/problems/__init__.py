"""Built-in equations, simulators, logged data and their tasks."""
