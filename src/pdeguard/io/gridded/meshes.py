"""Areas of the cells of curvilinear and unstructured grids."""

import numpy as np


def on_sphere(latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Unit vectors, along a new last axis, for positions in degrees."""
    φ, λ = np.deg2rad(latitude, dtype=np.float64), np.deg2rad(longitude, dtype=np.float64)
    return np.stack([np.cos(φ) * np.cos(λ), np.cos(φ) * np.sin(λ), np.sin(φ)], -1)


def on_plane(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Vectors, along a new last axis, for positions in a plane."""
    return np.stack([x, y, np.zeros_like(x)], -1, dtype=np.float64)


def polygon_areas(corners: np.ndarray, *, sphere: bool) -> np.ndarray:
    """Areas from corners (..., corners, 3) in either direction. NaN pads a cell that has fewer corners.

    A cell is a fan of triangles a, b, c. On the unit sphere each has the area E of Van Oosterom and Strackee,
    tan(E / 2) = a · (b × c) / (1 + a·b + b·c + c·a).
    """
    a, area = corners[..., 0, :], np.zeros(corners.shape[:-2])
    for k in range(1, corners.shape[-2] - 1):
        b, c = corners[..., k, :], corners[..., k + 1, :]
        normal = np.cross(b - a, c - a)
        if sphere:
            triangle = 2 * np.arctan2((a * normal).sum(-1), 1 + (a * b + b * c + c * a).sum(-1))
        else:
            triangle = normal[..., 2] / 2
        area += np.nan_to_num(triangle)
    return np.abs(area)


def areas_from_centres(centres: np.ndarray) -> np.ndarray:
    """An estimate from centres (..., n, m, 3) alone: the parallelogram of the steps between neighbours."""
    return np.linalg.norm(np.cross(*np.gradient(centres, axis=(-3, -2))), axis=-1)
