"""The closed loop on public simulators, beside least squares with MPC and an oracle."""

from pdeguard.bench.loops.packages import require

require("gymnasium")
