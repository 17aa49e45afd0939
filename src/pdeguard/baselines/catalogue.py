"""The control baselines, by their names in SafeDiffCon's tables."""

from pdeguard.baselines.baseline import Baseline
from pdeguard.baselines.cdt import DecisionTransformer
from pdeguard.baselines.cloning import Cloning, SafeCloning
from pdeguard.baselines.lagrangian import PredictiveLagrangian, SupervisedLagrangian
from pdeguard.baselines.pid import PID
from pdeguard.baselines.trebi import Trebi

# Each with the tables that it stands in.
ALL = ("burgers", "tokamak", "smoke")
BASELINES: dict[str, tuple[type[Baseline], tuple[str, ...]]] = {
    "BC": (Cloning, ALL),
    "BC-Safe": (SafeCloning, ALL),
    "PID": (PID, ("burgers",)),
    "SL-Lag": (SupervisedLagrangian, ("burgers", "tokamak")),
    "MPC-Lag": (PredictiveLagrangian, ("burgers", "tokamak")),
    "CDT": (DecisionTransformer, ALL),
    "TREBI": (Trebi, ALL),
}
