"""The figures of Hansen et al. (2023), and our targets beside them, by problem and parameter.

Only Stefan at u* = 0.6 is in the paper's table. The other figures were measured with its released weights.
"""

from pdeguard.bench.table import Target

# CE, LL and MSE
FIGURES: dict[tuple[str, str], dict[str, tuple[str, str, str]]] = {
    ("stefan", "0.6"): {
        "ANP": ("-1.30e-2", "3.53", "5.38e-3"),
        "SoftC-ANP": ("-1.72e-2", "3.57", "6.81e-3"),
        "HardC-ANP": ("0", "2.33", "5.18e-3"),
        "ProbConserv-ANP": ("0", "3.56", "1.89e-3"),
    },
    ("stefan", "0.5"): {
        "ANP": ("-3.07e-2", "-0.42", "1.46e-2"),
        "HardC-ANP": ("0", "-9.00", "1.36e-2"),
        "ProbConserv-ANP": ("0", "-0.19", "1.40e-2"),
    },
    ("pme", "1"): {
        "ANP": ("6.7e-3", "3.49", "9.6e-5"),
        "SoftC-ANP": ("5.6e-3", "3.12", "1.10e-4"),
        "HardC-ANP": ("0", "3.15", "4.3e-5"),
        "ProbConserv-ANP": ("0", "3.57", "1.7e-5"),
    },
    ("pme", "3"): {
        "ANP": ("-1.2e-3", "3.67", "1.88e-4"),
        "SoftC-ANP": ("-6e-4", "3.46", "2.04e-4"),
        "HardC-ANP": ("0", "3.43", "1.83e-4"),
        "ProbConserv-ANP": ("0", "3.68", "2.05e-4"),
    },
    ("pme", "6"): {
        "ANP": ("-2.6e-3", "3.82", "7.62e-4"),
        "SoftC-ANP": ("-3.0e-3", "3.50", "7.81e-4"),
        "HardC-ANP": ("0", "3.40", "7.58e-4"),
        "ProbConserv-ANP": ("0", "3.83", "1.03e-3"),
    },
}
SHOCKS = {
    ("stefan", "0.6"): {"ANP": "0.197 ± 0.020", "HardC-ANP": "0.196", "ProbConserv-ANP": "0.240 ± 0.018"}
}


def published(problem: str, key: str, method: str) -> tuple[str, str, str]:
    """CE, LL and MSE, or blanks where there are none."""
    return FIGURES.get((problem, key), {}).get(method, ("", "", ""))


def mse_targets(problem: str, key: str) -> tuple[Target | None, Target | None]:
    """After the update and before it. Past the paper's table, half the lowest error of any of its methods."""
    if problem == "stefan" and key in ("0.6", "range"):
        return ("≤", 0.6e-3), ("≤", 2e-3)
    errors = [float(mse) for _, _, mse in FIGURES.get((problem, key), {}).values()]
    return ("≤", min(errors) / 2) if errors else None, None
