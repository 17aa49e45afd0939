"""Safe planning and control from logs. Nothing here can reach a simulator."""
