import numpy as np
import pytest

from pdeguard.problems.catalogue import plant_named
from pdeguard.problems.smoke import on_the_left
from pdeguard.problems.smoke.policy import Route


@pytest.mark.parametrize(("name", "count"), [("burgers", 3), ("tokamak", 3), ("smoke", 17)])
def test_steering_gives_what_a_replay_of_its_controls_gives(name, count, request):
    if name == "tokamak":
        request.getfixturevalue("kstar")
    plant = plant_named(name)
    if name == "smoke":
        plant.steps = 3
        initial = np.array([Route.draw(np.random.RandomState(seed)).puff() for seed in range(count)])
        base = np.ones((count, 3, *plant.control_shape), np.float32)
    else:
        initial, base = plant.draw(count, np.random.default_rng(0)).values()
    shown = []

    def policy(step, seen):
        shown.append(seen["state"].copy())
        feedback = seen["state"].reshape(count, -1).std(1).reshape(-1, *[1] * len(plant.control_shape))
        return (base[:, step] * (1 + 0.01 * feedback)).astype(np.float32)

    steered = plant.steer(initial, policy)
    for key, array in plant.respond({"initial": initial, "control": steered["control"]}).items():
        np.testing.assert_allclose(steered[key], array, atol=1e-5)
    np.testing.assert_allclose(np.stack(shown, 1), steered["state"][:, :-1], atol=1e-6)
    assert not np.array_equal(steered["control"], base)


def test_a_start_is_on_the_left_where_the_policy_takes_it_to_be():
    routes = [Route.draw(np.random.RandomState(seed)) for seed in range(200)]
    left = on_the_left(np.array([route.puff() for route in routes]))
    assert left.tolist() == [route.waypoints[1, 0] < 56 for route in routes]
