"""The smoke problem: its room, its simulator, the policy behind its logs, and its task."""

from pdeguard.problems.smoke.plant import LIMIT, Smoke, on_the_left

__all__ = ["LIMIT", "Smoke", "on_the_left"]
